//go:build linux

package packages

import (
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/twillnet/twill/lab"
)

//go:embed boot.sh
var bootScript string

// A machine is a lab host with its own root, processes and systemd. Nothing that it writes reaches the real one.
type machine struct {
	*lab.Host
	t    *testing.T
	init *lab.Process
}

func boot(t *testing.T, h *lab.Host) *machine {
	t.Helper()
	for _, program := range []string{"/lib/systemd/systemd", "dpkg", "rpm"} {
		if _, err := exec.LookPath(program); err != nil {
			lab.Unavailable(t, program+" is missing: run scripts/install packages")
		}
	}
	layer := filepath.Join(h.Dir, "layer")
	must(t, os.MkdirAll(layer, 0o755))
	checkout, err := filepath.Abs("../..")
	must(t, err)
	cmd := exec.Command("sh", "-c", `echo 0 >"$0/cgroup.procs" && exec unshare --cgroup sh -c "$@"`, newCgroup(t, h), bootScript, "boot", layer, h.Name, checkout)
	// Asked for this way, Go also makes every mount private.
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWUTS | syscall.CLONE_NEWIPC, Unshareflags: syscall.CLONE_NEWNS}
	m := &machine{Host: h, t: t, init: h.StartCmd("systemd", cmd)}
	t.Cleanup(func() {
		if log, err := os.ReadFile(m.path("/run/units.log")); err == nil && t.Failed() {
			t.Logf("log of the units on %s:\n%s", h.Name, lab.Tail(string(log), 60))
		}
	})
	// Until it has become systemd, its root may still be the real one, where no command may run.
	lab.Eventually(t, lab.Patience, func() error {
		if m.init.Exited() {
			t.Fatalf("%s has not booted", h.Name)
		}
		if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", m.init.Pid())); string(name) != "systemd\n" {
			return errors.New("systemd has not started")
		}
		return m.try("systemctl is-active basic.target").Err
	})
	m.write("/etc/systemd/system/service.d/engine.conf", "[Service]\nEnvironment=TWILL_ENGINE="+lab.Engine()+"\n")
	return m
}

// newCgroup makes one of version 2 below this process's own. It needs no controllers.
func newCgroup(t *testing.T, h *lab.Host) string {
	t.Helper()
	mounts := strings.Fields(h.Output(exec.Command("findmnt", "--noheadings", "--types", "cgroup2", "--output", "TARGET")).Stdout)
	own, err := os.ReadFile("/proc/self/cgroup")
	must(t, err)
	_, below, found := strings.Cut("\n"+string(own), "\n0::")
	if len(mounts) == 0 || !found {
		lab.Unavailable(t, "systemd needs a cgroup of version 2: mount that file system")
	}
	dir, err := os.MkdirTemp(filepath.Join(mounts[0], strings.TrimSpace(below)), "twill-systemd.")
	must(t, err)
	t.Cleanup(func() {
		lab.Eventually(t, lab.Patience, func() error { return exec.Command("find", dir, "-type", "d", "-delete").Run() })
	})
	return dir
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// try runs a line of shell as the machine's root.
func (m *machine) try(line string) lab.Result {
	m.t.Helper()
	if m.init.Exited() {
		m.t.Fatalf("%s is down", m.Name)
	}
	cmd := exec.Command("nsenter", "--target", strconv.Itoa(m.init.Pid()), "--mount", "--uts", "--ipc", "--pid", "--cgroup", "sh", "-ec", line)
	cmd.Env = []string{"PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME=/tmp", "LC_ALL=C"}
	return m.Output(cmd)
}

func (m *machine) run(line string) string {
	m.t.Helper()
	result := m.try(line)
	if result.Err != nil {
		m.t.Fatalf("%s: %v\n%s", m.Name, result.Err, result.Stdout)
	}
	return strings.TrimSpace(result.Stdout)
}

func (m *machine) expect(line, want string) {
	m.t.Helper()
	if got := m.run(line); got != want {
		m.t.Errorf("%s: %s printed %q, want %q", m.Name, line, got, want)
	}
}

// await waits until a line prints some words.
func (m *machine) await(line, words string) {
	m.t.Helper()
	lab.Eventually(m.t, lab.Patience, func() error {
		if result := m.try(line); !strings.Contains(result.Stdout, words) {
			return fmt.Errorf("%s: %s gave %+v, want %q", m.Name, line, result, words)
		}
		return nil
	})
}

// path returns where the test finds a path of the machine's.
func (m *machine) path(inside string) string {
	return fmt.Sprintf("/proc/%d/root%s", m.init.Pid(), inside)
}

func (m *machine) write(path, content string) {
	m.t.Helper()
	must(m.t, os.MkdirAll(filepath.Dir(m.path(path)), 0o755))
	must(m.t, os.WriteFile(m.path(path), []byte(content), 0o644))
}

// upload copies a file to the machine, and returns its path there.
func (m *machine) upload(path string) string {
	m.t.Helper()
	m.Run("cp", path, m.path("/tmp/"))
	return "/tmp/" + filepath.Base(path)
}

// files lists what the machine has that the real one lacks, and the files that it has changed. The package
// managers' own records are left out.
func (m *machine) files() string {
	m.t.Helper()
	var names []string
	must(m.t, fs.WalkDir(os.DirFS(m.path("/run/changes")), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if slices.Contains([]string{"var/lib/dpkg", "var/log", "var/cache"}, name) {
			return fs.SkipDir
		}
		_, absent := os.Lstat("/" + name)
		if isRemoval := entry.Type()&fs.ModeCharDevice != 0; !isRemoval && (absent != nil || !entry.IsDir()) {
			names = append(names, "/"+name+"\n")
		}
		return nil
	}))
	return strings.Join(names, "")
}

// addPod does as a container runtime would, with the plugin and the config that the agent has installed.
func (m *machine) addPod(name string) lab.Endpoint {
	m.t.Helper()
	var list struct {
		CNIVersion, Name string
		Plugins          []map[string]any
	}
	must(m.t, json.Unmarshal([]byte(m.run("cat /etc/cni/net.d/10-twill.conflist")), &list))
	list.Plugins[0]["cniVersion"], list.Plugins[0]["name"] = list.CNIVersion, list.Name
	config, err := json.Marshal(list.Plugins[0])
	must(m.t, err)
	m.write("/tmp/cni.json", string(config))
	var result struct {
		IPs []struct{ Address netip.Prefix }
	}
	must(m.t, json.Unmarshal([]byte(m.run(fmt.Sprintf(`ip netns add %s; ip -n %[1]s link set lo up
		CNI_COMMAND=ADD CNI_CONTAINERID=%[1]s CNI_NETNS=/run/netns/%[1]s CNI_IFNAME=eth0 CNI_PATH=/opt/cni/bin /opt/cni/bin/twill-cni </tmp/cni.json`, name))), &result))
	return m.Lab().Adopt(name, m.path("/run/netns/"+name)).At(result.IPs[0].Address.Addr())
}
