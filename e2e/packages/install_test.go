//go:build linux

package packages

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/twillnet/twill/lab"
)

// The folders that "make build-packages" fills.
const (
	ofCheckout = "dist"
	ofClone    = "dist-of-clone"
)

// built returns the path of the one file that fits a pattern.
func built(t *testing.T, folder, pattern string) string {
	t.Helper()
	paths, _ := filepath.Glob(filepath.Join(os.Getenv("LAB_BIN"), folder, pattern))
	if len(paths) != 1 {
		lab.Unavailable(t, fmt.Sprintf("$LAB_BIN/%s has %d files like %s: run make build-packages", folder, len(paths), pattern))
	}
	return paths[0]
}

// A manager has the commands of a package manager. The first two take the package's path.
type manager struct{ pattern, install, upgrade, remove string }

var (
	dpkg = manager{"*_" + strings.Replace(runtime.GOARCH+".", "arm.", "armhf.", 1) + "deb", "dpkg --install ", "dpkg --install ", "dpkg --remove twill"}
	// Debian's rpm knows of no package that provides /bin/sh. Its records go to $HOME.
	rpm = manager{
		"*." + map[string]string{"amd64": "x86_64", "arm64": "aarch64", "arm": "armv7hl"}[runtime.GOARCH] + ".rpm",
		"rpm --force-debian --nodeps --install ", "rpm --force-debian --nodeps --upgrade --replacepkgs ", "rpm --force-debian --erase twill",
	}
)

// configure takes the comment mark off some of the example's keys, and gives them values.
func (m *machine) configure(settings ...string) {
	m.t.Helper()
	for _, setting := range settings {
		key, _, _ := strings.Cut(setting, ":")
		m.run(fmt.Sprintf(`sed -i 's|^#\?%s:.*|%s|' /etc/twill/config.yaml; grep -q '^%[1]s:' /etc/twill/config.yaml`, key, setting))
	}
}

func (m *machine) startServer() {
	m.t.Helper()
	m.configure("advertise: " + m.PublicAddr().String())
	m.run("systemctl enable --now twill-server")
}

func (m *machine) pointAt(server *machine, tokenFile string) {
	m.t.Helper()
	m.configure("server: "+server.URLFor(m.Host), "token: "+server.run("cat /var/lib/twill/"+tokenFile))
}

// show is the command that prints a property of a unit.
func show(unit, property string) string {
	return "systemctl show --value --property " + property + " " + unit
}

func TestPackagesRunTheFirstMeshAndAreRemovedCleanly(t *testing.T) {
	t.Parallel()
	t.Run("deb", func(t *testing.T) { installAndRemove(t, dpkg, ofCheckout) })
	t.Run("deb of a fresh clone", func(t *testing.T) { installAndRemove(t, dpkg, ofClone) })
	t.Run("rpm", func(t *testing.T) { installAndRemove(t, rpm, ofCheckout) })
}

func installAndRemove(t *testing.T, with manager, folder string) {
	t.Parallel()
	l := lab.New(t)
	source := built(t, folder, with.pattern)
	server, home := boot(t, l.Site("cloud", lab.OneToOne).Host("server")), boot(t, l.Site("home", lab.Restricted).Host("home"))
	var path string
	before := map[*machine]string{}
	for _, m := range []*machine{server, home} {
		before[m], path = m.Dump()+m.files(), m.upload(source)
		if said := m.run(with.install + path); !strings.Contains(said, "systemctl enable --now") {
			t.Errorf("installing does not say what to do next: %s", said)
		}
		m.expect("systemctl is-active twill-server twill-agent || systemctl is-enabled twill-server twill-agent || true", "inactive\ninactive\ndisabled\ndisabled")
	}
	home.expect("stat -c '%a %U' /etc/twill/config.yaml /usr/bin/twill", "600 root\n755 root")
	home.expect("systemd-analyze verify twill-server.service twill-agent.service 2>&1", "")
	home.expect("kubectl-twill version", home.run("twill version"))

	// systemctl returns once the units are ready, so nothing here waits.
	server.startServer()
	home.pointAt(server, "token")
	home.run("systemctl enable --now twill-agent")
	a, b := server.addPod("a"), home.addPod("b")
	lab.MustReach(t, a, b)
	lab.MustReach(t, b, a)
	home.await("twill status", "direct")
	identity := home.run("cat /var/lib/twill/node.env")

	process := home.run(show("twill-agent", "MainPID"))
	home.run(with.upgrade + path)
	if home.run(show("twill-agent", "MainPID")) == process {
		t.Error("an upgrade has left the old program running")
	}
	home.expect("systemctl is-active twill-agent twill-server; systemctl is-enabled twill-agent", "active\ninactive\nenabled")
	lab.MustReach(t, a, b)

	// What a removal keeps is enough to return as the same node, with no token.
	home.run(with.remove)
	home.expect("grep -lx twill /proc/[0-9]*/comm || true", "")
	home.run(with.install + path + "; echo >/etc/twill/config.yaml; systemctl enable --now twill-agent")
	home.expect("cat /var/lib/twill/node.env", identity)
	lab.MustReach(t, a, home.addPod("c"))

	kept := map[*machine][]string{server: {"/var/lib/twill"}}
	for _, m := range []*machine{home, server} {
		if m.run(with.remove); with == dpkg {
			m.run("dpkg --purge twill; ! dpkg --status twill")
		} else {
			// rpm has no purge. Its shells' folders belong to their own packages, which may not be installed.
			kept[m] = []string{"/var/lib/twill", "/etc/twill", "/usr/share/"}
			m.expect("ls /etc/twill; find /run/changes/usr -name '*twill*' ! -type c", "config.yaml.rpmsave")
		}
		m.mustBeAsBefore(before[m], kept[m]...)
	}
	server.run("test -s /var/lib/twill/server/server.json")
}

func (m *machine) mustBeAsBefore(before string, kept ...string) {
	m.t.Helper()
lines:
	for line := range strings.Lines(lab.Diff(before, m.Dump()+m.files())) {
		for _, prefix := range kept {
			if strings.HasPrefix(line, "+ "+prefix) {
				continue lines
			}
		}
		m.t.Errorf("%s is not as it was: %s", m.Name, line)
	}
}

// On a node where twill runs in a pod, the package may be there for its commands alone.
func TestPurgeLeavesATwillThatTheUnitsDidNotRun(t *testing.T) {
	t.Parallel()
	m := boot(t, lab.New(t).Site("cloud", lab.Public).Host("server"))
	m.run(dpkg.install + m.upload(built(t, ofCheckout, dpkg.pattern)))
	m.write("/etc/systemd/system/other.service", "[Service]\nType=notify\nExecStart=/usr/bin/twill server\n")
	m.run("systemctl start other; systemctl stop other; dpkg --purge twill")
	m.run("ls /etc/cni/net.d/10-twill.conflist /var/lib/twill/agent/identity.json")
}
