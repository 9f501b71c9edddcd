//go:build linux

package cluster

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twillnet/twill/lab"
	"github.com/twillnet/twill/lab/kube"
)

const bootstrapDir = "/var/run/secrets/twill.dev"

// The cluster is as kubeadm makes one in a cloud. The API server advertises a private address, the
// kubeconfig has that too, and only its certificate names the public one.
func TestManifestWithNoFlags(t *testing.T) {
	s := newStory(t)
	control := s.lab.Site("cloud", lab.OneToOne, lab.DualStack()).Host("control")
	home := s.lab.Site("house", lab.Restricted, lab.DualStack()).Host("home")
	office := s.lab.Site("tower", lab.Symmetric).Host("office")
	s.cluster = kube.Start(control, kube.Options{
		PodCIDRs:          prefixes("10.244.0.0/16", "fd00:244::/56"),
		ServiceCIDRs:      prefixes("10.96.0.0/16", "fd00:96::/112"),
		AllocateNodeCIDRs: true,
		ProxyMode:         kube.NFTables,
		Advertise:         control.Addr(),
	})
	s.addServerNode(control)
	s.addNode(home)
	s.addNode(office)
	s.cluster.StartDNS(control)
	s.install()

	s.step("blocks are the podCIDRs", s.checkBlocksArePodCIDRs)
	s.step("pods and hosts reach pods", s.checkPodTraffic)
	s.step("services", func() {
		s.checkServices(home)
		s.checkServices(office)
	})
	s.step("an added range", func() { s.checkAddedRange(home, office, "spec.podCIDRs") })
	s.step("DNS", s.checkDNS)
	s.step("doctor", func() { s.checkDoctor(home, control) })
	s.step("policies", func() { s.checkPolicies(control, home, office) })
	s.step("kubelets behind NAT", func() {
		for _, h := range []*lab.Host{home, office} {
			s.checkKubectl(h)
			for _, scraper := range s.nodes {
				s.awaitScrape(s.pods[scraper], h)
			}
		}
	})
	s.step("the private API server from behind NAT", func() {
		for _, h := range []*lab.Host{home, office} {
			s.checkAPIFromBehindNAT(h, s.cluster.APIServers...)
		}
	})
	s.step("a server's commands run in its pod", func() {
		s.must(mentions(s.cluster.Kubectl("-n", namespace, "exec", "ds/twill-server", "--", "twill", "get", "nodes"), "home", "office"))
	})
	s.step("a kubelet is kept off the balancer", func() {
		s.must(mentions(home.Twill("use-balancer", s.cluster.Node(home).Kubeconfig).Stderr, "wait for the other"))
	})
	s.step("webhook behind NAT", func() { s.checkWebhook(office) })
	s.step("reports", func() {
		s.checkReports()
		for _, h := range s.nodes {
			s.awaitEvent(h, "Joined")
		}
	})
	s.step("kubectl twill", func() { s.checkAsking(s.kubectlTwill(), home, control) })
	s.step("annotations", func() { s.checkAnnotations(home, office) })
	s.step("agents have no API rights", func() { s.checkNoRights(home) })
	s.step("a token speaks for its own node", func() { s.checkTokenIsBound(home, office) })
	s.step("a claimed address draws nothing", func() { s.checkClaim(office, home, control) })
	s.step("rolling upgrade", func() { s.checkUpgrade(home) })
	s.step("reboot", func() { s.checkReboot(home) })
	s.step("wiped node keeps its podCIDRs", func() {
		s.reinstall(home)
		s.checkBlocksArePodCIDRs()
	})
	s.step("deleted node takes its new podCIDRs", func() {
		s.deleteNode(home, office)
		s.cluster.Node(home).RestartKubelet()
		s.checkReturn(home)
		s.checkBlocksArePodCIDRs()
	})
	s.step("API outage", func() { s.checkOutage(office) })
	s.step("new public address", func() {
		defer s.keepPairsBusy()()
		office.Site.ChangeAddress()
		s.checkPodTraffic()
		s.awaitEvent(office, "PublicAddressChanged", office.PublicAddr().String())
	})
}

func prefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

func (s *story) checkBlocksArePodCIDRs() {
	for _, h := range s.nodes {
		blocks, want := h.Status().Blocks, s.podCIDRs(h)
		if len(want) != 2 || !slices.Equal(blocks, want) {
			s.Fatalf("%s has the blocks %v, and the podCIDRs %v", h.Name, blocks, want)
		}
		if addrs := s.pods[h].Addrs(); len(addrs) != 2 || !want[0].Contains(addrs[0]) || !want[1].Contains(addrs[1]) {
			s.Errorf("the pod on %s has %v, want an address in each of %v", h.Name, addrs, want)
		}
	}
}

// bootstrapFile returns a file that the kubelet gave a node's agent.
func (s *story) bootstrapFile(h *lab.Host, name string) string {
	s.Helper()
	content, err := os.ReadFile(s.twillPod("agent", h).File(filepath.Join(bootstrapDir, name)))
	s.must(err)
	return string(content)
}

func (s *story) checkNoRights(h *lab.Host) {
	rights := func(account string) string {
		return s.cluster.Kubectl("auth", "can-i", "--list", "-n", namespace, "--as", "system:serviceaccount:"+namespace+":"+account)
	}
	if diff := lab.Diff(rights("nobody"), rights("twill-agent")); strings.Contains(diff, "+ ") {
		s.Errorf("agents have more rights than any account:\n%s", diff)
	}
	// The token is for twill alone, so the API server does not even know who asks.
	result := s.cluster.TryKubectl("get", "--raw", "/api", "--kubeconfig", os.DevNull, "--insecure-skip-tls-verify",
		"--server", kube.URL(s.cluster.Host.Addr()), "--token", s.bootstrapFile(h, "token"))
	s.must(mentions(result.Stderr, "logged in"))
}

// checkTokenIsBound starts an agent with one node's token and another's name.
func (s *story) checkTokenIsBound(owner, named *lab.Host) {
	stray := owner.Site.Host("stray")
	stray.WriteFile("bootstrap/servers.json", s.bootstrapFile(owner, "servers.json"))
	dir := filepath.Dir(stray.WriteFile("bootstrap/token", s.bootstrapFile(owner, "token")))
	s.underStreams(func() {
		agent := stray.Launch("agent", "--bootstrap-dir", dir, "--node-name", named.Name)
		s.eventually(func() error {
			if status, err := stray.TryStatus(); err == nil && len(status.Blocks) > 0 {
				s.Fatalf("it joined: %+v", status)
			}
			return mentions(agent.Log(), "token", owner.Name, named.Name)
		})
		agent.Kill()
	})
	s.checkPodTraffic()
}

// checkClaim gives a node's kubelet the InternalIP of another node, and then that of a server.
func (s *story) checkClaim(claimant, node, server *lab.Host) {
	for victim, sender := range map[*lab.Host]*lab.Host{node: server, server: node} {
		// A kubelet reports only an address that its host has.
		claimant.Run("ip", "address", "add", victim.Addr().String(), "dev", "lo")
		s.cluster.Node(claimant).RestartKubelet(victim.Addr())
		s.awaitTwillNode(claimant, "the claim", func(n twillNode) bool { return n.hasProblem(victim.Addr().String()) })
		s.throughout(time.Second, func() error {
			if name, _ := s.scrape(sender, victim.Addr()); name == claimant.Name {
				return fmt.Errorf("%s drew what %s sent to %s", claimant.Name, sender.Name, victim.Name)
			}
			return nil
		})
		lab.MustReach(s, s.pods[sender], s.pods[victim])
		claimant.Run("ip", "address", "delete", victim.Addr().String()+"/32", "dev", "lo")
	}
	s.cluster.Node(claimant).RestartKubelet(claimant.Addrs()...)
	s.awaitLogs(node)
	s.awaitLogs(claimant)
}

// checkUpgrade replaces all twill's pods at once, as applying a new manifest does.
func (s *story) checkUpgrade(h *lab.Host) {
	old := slices.Concat(s.twillPods("server"), s.twillPods("agent"))
	forwarded := s.dialEcho(s.cluster.Host, s.portForward(h))
	defer forwarded.Close()
	s.underStreams(func() {
		s.cluster.Kubectl("rollout", "restart", "daemonset", "-n", namespace)
		s.cluster.Kubectl("rollout", "status", "daemonset", "-n", namespace, "--timeout", kube.Patience.String())
	})
	if err := echoes(forwarded, lab.Patience); err != nil {
		s.Errorf("a port-forward broke: %v", err)
	}
	for _, name := range slices.Concat(s.twillPods("server"), s.twillPods("agent")) {
		if slices.Contains(old, name) {
			s.Errorf("%s was not replaced", name)
		}
	}
	s.checkPodTraffic()
}

func (s *story) checkReboot(h *lab.Host) {
	node, blocks := s.cluster.Node(h), h.Status().Blocks
	node.PowerOff()
	if dump := h.Dump(); strings.Contains(dump, "twill") {
		s.Fatalf("the lab left some of twill on a node that is off:\n%s", dump)
	}
	node.PowerOn()
	s.pods[h] = s.cluster.Pod("default", podName(h))
	s.checkPodTraffic()
	s.awaitLogs(h)
	s.awaitStatus(h, func(status lab.Status) error {
		if !slices.Equal(status.Blocks, blocks) || status.Pods != 1 {
			return fmt.Errorf("it had %v and one pod, and now has %v and %d", blocks, status.Blocks, status.Pods)
		}
		return nil
	})
}

// checkOutage crashes an agent while there is no API server.
func (s *story) checkOutage(h *lab.Host) {
	agent := s.twillPod("agent", h)
	s.underStreams(func() {
		s.cluster.StopAPIServer()
		s.checkPodTraffic()
		agent.Kill()
		s.awaitStatus(h, ready)
		s.awaitStatus(h, sessions(1))
		s.checkPodTraffic()
		s.cluster.StartAPIServer()
	})
	s.awaitLogs(h)
	// The servers follow the cluster again.
	s.cluster.Kubectl("annotate", "node", h.Name, "twill.dev/no-such-flag=1")
	s.awaitTwillNode(h, "the bad annotation", func(n twillNode) bool { return n.hasProblem("twill.dev/no-such-flag") })
}
