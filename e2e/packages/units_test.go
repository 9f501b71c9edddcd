//go:build linux

package packages

import (
	"strings"
	"testing"

	"github.com/twillnet/twill/lab"
)

func installed(t *testing.T, h *lab.Host) *machine {
	t.Helper()
	m := boot(t, h)
	m.run(dpkg.install + m.upload(built(t, ofCheckout, dpkg.pattern)))
	return m
}

// kubelet fails unless the mesh address is on the host when it starts. It does not itself wait for twill.
const kubelet = `[Service]
Type=oneshot
RemainAfterExit=yes
EnvironmentFile=/var/lib/twill/node.env
ExecStart=/bin/sh -c 'ip address show twill0 | grep " ${MESH_IPV4}/"'
[Install]
WantedBy=multi-user.target
`

func TestKubeletStartsOnceTheNodeIsReady(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	server, home := installed(t, l.Site("cloud", lab.Public).Host("server")), installed(t, l.Site("home", lab.Restricted).Host("home"))
	server.startServer()
	home.pointAt(server, "token")
	home.write("/etc/systemd/system/kubelet.service", kubelet)

	heal := l.Cut(server.Site, home.Site)
	home.run("systemctl enable twill-agent kubelet; systemctl start --no-block multi-user.target")
	home.await(show("twill-agent", "StatusText"), "not ready")
	home.expect(show("twill-agent kubelet", "ActiveState")+" | xargs", "activating inactive")
	heal()
	home.await(show("kubelet", "ActiveState")+" | grep -x active", "active")
	home.await(show("twill-agent", "StatusText")+" | cut -c-5", "ready")

	// A member needs no server, even where the host has lost all that twill had set up.
	server.run("systemctl stop twill-server")
	server.expect(show("twill-server", "Result"), "success")
	home.run("systemctl stop multi-user.target kubelet twill-agent; twill uninstall --keep-state; systemctl start multi-user.target")
	home.expect("systemctl is-active twill-agent kubelet | xargs", "active active")

	home.run("systemctl kill --signal KILL twill-agent")
	home.await(show("twill-agent", "NRestarts,SubState")+" | xargs", "1 running")
}

func TestUnitsDoNotHoldUpTheBoot(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	server, home := installed(t, l.Site("cloud", lab.Public).Host("server")), installed(t, l.Site("home", lab.Restricted).Host("home"))
	for _, c := range []struct{ change, unit, cause string }{
		{"true", "twill-agent", "no server is given"},
		{"echo 'prot: 1' >/etc/twill/config.yaml", "twill-agent", "prot"},
		{"rm /etc/twill/config.yaml", "twill-server", "/etc/twill/config.yaml"},
	} {
		home.run(c.change + "; ! systemctl start " + c.unit)
		home.expect(show(c.unit, "SubState"), "failed") // and not about to start again
		if said := home.run(show(c.unit, "StatusText") + "; tail -1 /run/units.log"); !strings.Contains(said, c.cause) {
			t.Errorf("after %s, %s says %q", c.change, c.unit, said)
		}
	}

	// A machine that cannot join lets the boot go on, and joins when it can.
	server.startServer()
	home.write("/etc/twill/config.yaml", "#server:\n#token:\n")
	home.pointAt(server, "token")
	home.expect(show("twill-agent", "TimeoutStartUSec"), "1min")
	const sooner = "/etc/systemd/system/twill-agent.service.d/sooner.conf"
	home.write(sooner, "[Service]\nTimeoutStartSec=1\n")
	heal := l.Cut(server.Site, home.Site)
	home.run("systemctl enable twill-agent; timeout 30 systemctl start multi-user.target; rm " + sooner + "; systemctl daemon-reload")
	heal()
	home.await(show("twill-agent", "SubState"), "running")
}

func TestServersAreReadyWithoutAQuorum(t *testing.T) {
	t.Parallel()
	l := lab.New(t)
	first, second := installed(t, l.Site("one", lab.Public).Host("first")), installed(t, l.Site("two", lab.Public).Host("second"))
	// The commands find the data directory in the config, unasked.
	first.run("printf 'disable-agent: true\ndata-dir: /var/lib/elsewhere\n' >>/etc/twill/config.yaml")
	first.startServer()
	second.configure("server: "+first.URLFor(second.Host), "token: "+first.run("cat /var/lib/elsewhere/server-token"))
	second.startServer()
	first.await("twill get servers | grep second", "voter")

	first.run("systemctl stop twill-server")
	second.run("systemctl restart twill-server; twill probe ready")

	// A machine has one role at a time.
	second.run("systemctl start twill-agent")
	second.expect("systemctl is-active twill-server twill-agent | xargs", "inactive active")
	first.run("systemctl start twill-server; twill probe ready")
}
