//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/twillnet/twill/lab"
)

// wholeHost describes a host's network and folders. The lab's own files are left out.
func wholeHost(h *lab.Host) string {
	files := h.Run("sh", "-c", `find "$@" 2>/dev/null | sort`, "sh", h.DataDir, h.CNIConfDir, h.CNIBinDir, filepath.Join(h.Dir, "opt"))
	return h.Dump() + files
}

func mustBeAsBefore(t *testing.T, before string, h *lab.Host) {
	t.Helper()
	if diff := lab.Diff(before, wholeHost(h)); diff != "" {
		t.Errorf("%s is not as it was:\n%s", h.Name, diff)
	}
}

type uninstallReport struct {
	Removed   []struct{ Kind, Name string }
	KeptStore string
}

func TestUninstallLeavesTheHostAsItWas(t *testing.T) {
	t.Parallel()
	c := newTrio(t, lab.DualStack())
	h := c.left
	// Turning forwarding on and off changes the first two.
	h.Sysctl("ipv4/conf/all/accept_redirects", "0")
	h.Sysctl("ipv4/conf/lo/forwarding", "1")
	h.Run("iptables-nft", "-P", "FORWARD", "DROP")
	h.Run("ip6tables-legacy", "-w", "-P", "FORWARD", "DROP")
	h.Run("ip", "link", "add", "twpeer", "type", "veth", "peer", "name", "twillight")
	h.WriteFile("cni-conf/99-theirs.conflist", "{}")
	before, legacy := wholeHost(h), h.Run("ip6tables-legacy", "-w", "-S")

	c.start("--cluster-cidr", podRangeBoth, "--apiserver", "192.0.2.1:6443").settleOn("direct")
	h.Daemon().Stop()
	h.StartAgent(c.server, "--cni-bin-dir", filepath.Join(h.Dir, "opt", "cni", "bin"))
	own := h.DataDir
	for cause, dir := range map[string]string{"stop it first": own, "another data directory": filepath.Join(h.Dir, "opt", "elsewhere")} {
		h.DataDir = dir
		if result := h.Twill("uninstall"); result.Code != 1 || !strings.Contains(result.Stderr, cause) {
			t.Errorf("with twill running, and the data directory %s: %+v", dir, result)
		}
	}
	h.DataDir = own
	lab.MustReach(t, c.a, c.b)

	h.Daemon().Kill()
	mustMention(t, h.MustTwill("uninstall"), "link twill0", "sysctl net/ipv4/ip_forward = 0", "10-twill.conflist", "twill delete node")
	mustBeAsBefore(t, before, h)
	if diff := lab.Diff(legacy, h.Run("ip6tables-legacy", "-w", "-S")); diff != "" {
		t.Errorf("ip6tables-legacy is not as it was:\n%s", diff)
	}
	if again := twillJSON[uninstallReport](t, h, "uninstall"); len(again.Removed) > 0 {
		t.Errorf("a second run removed %v", again.Removed)
	}
	mustBeAsBefore(t, before, h)
}

func TestUninstallKeepsAServersStoreUnlessTold(t *testing.T) {
	t.Parallel()
	n := newSoloServer(t)
	n.WriteFile("data/notes", "the administrator's")
	n.WriteFile("cni-bin/loopback", "another program's")
	before := wholeHost(n.Host)
	n.StartServer()
	token := n.Token()
	n.Daemon().Stop()
	mustMention(t, n.Twill("uninstall", "--keep-state", "--delete-cluster").Stderr, "use one")
	mustMention(t, n.MustTwill("uninstall"), "store is kept", "--delete-cluster")

	n.StartServer("--disable-agent")
	if n.Token() != token {
		t.Error("the cluster did not survive")
	}
	n.Daemon().Stop()
	if report := twillJSON[uninstallReport](t, n.Host, "uninstall", "--delete-cluster"); report.KeptStore != "" {
		t.Errorf("it kept %s", report.KeptStore)
	}
	mustBeAsBefore(t, before, n.Host)
}

func TestUninstallGivesFlannelItsAddressesBack(t *testing.T) {
	t.Parallel()
	h := newSoloServer(t).Host
	h.WriteFile("networks/cbr0/10.244.1.2", "a-container\r\neth0")
	h.WriteFile("networks/cbr0/10.244.1.3", "twill\r\neth0")
	h.WriteFile("data/host.json", fmt.Sprintf(`{"version": 1, "data": {"sharedIn": %q}}`, filepath.Join(h.Dir, "networks")))
	h.MustTwill("uninstall")
	if left := strings.TrimSpace(h.Run("ls", filepath.Join(h.Dir, "networks", "cbr0"))); left != "10.244.1.2" {
		t.Errorf("host-local has the leases %q", left)
	}
}

func TestUninstallWithoutADataDirectory(t *testing.T) {
	t.Parallel()
	n := newSoloServer(t).start()
	n.Daemon().Kill()
	if err := os.RemoveAll(n.DataDir); err != nil {
		t.Fatal(err)
	}
	n.MustTwill("uninstall", "--cni-conf-dir", n.CNIConfDir, "--cni-bin-dir", n.CNIBinDir)
	left := strings.ReplaceAll(wholeHost(n.Host), n.Dir, "")
	for _, trace := range []string{"twill", "twp", "table 7350", "/loopback", "/data"} {
		if strings.Contains(left, trace) {
			t.Errorf("%q is left:\n%s", trace, left)
		}
	}
}

func TestUninstallLeavesForwardingThatIsNotItsToTurnOff(t *testing.T) {
	t.Parallel()
	for name, meanwhile := range map[string]func(*soloServer){
		"a bridge has come": func(n *soloServer) { n.Run("ip", "link", "add", "docker0", "type", "bridge") },
		"the host has rebooted": func(n *soloServer) {
			n.Run("sed", "-i", `s/"boot":"/&earlier-/`, filepath.Join(n.DataDir, "host.json"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newSoloServer(t).start()
			n.Daemon().Stop()
			meanwhile(n)
			report := twillJSON[uninstallReport](t, n.Host, "uninstall")
			if slices.ContainsFunc(report.Removed, func(r struct{ Kind, Name string }) bool { return r.Kind == "sysctl" }) {
				t.Errorf("it restored sysctls: %v", report.Removed)
			}
			mustMention(t, n.Dump(), "net/ipv4/ip_forward = 1", "net/ipv6/conf/all/forwarding = 1", "net/ipv6/conf/eth0/accept_ra = 2")
		})
	}
}
