//go:build linux

package cluster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twillnet/twill/lab"
	"github.com/twillnet/twill/lab/flannel"
	"github.com/twillnet/twill/lab/kube"
)

const flannelHostPort = 8700

// migration is a dual-stack cluster on flannel. first and second share a LAN, on which flannel
// routes as host-gw does. far is behind a cloud's 1:1 NAT, and is reached by VXLAN.
type migration struct {
	*story
	first, second, far, outsider *lab.Host
	// running holds every pod that has not been deleted, by name.
	running map[string]*kube.Pod
	streams map[string]*lab.Stream
}

func TestReplacingFlannel(t *testing.T) {
	m := &migration{story: newStory(t), running: map[string]*kube.Pod{}, streams: map[string]*lab.Stream{}}
	m.startOnFlannel()
	m.startStreams()
	// Each step goes on from the one before.
	m.step("dry run", m.checkDryRun)
	m.step("install", m.installBeside)
	m.step("switch one", func() {
		m.migrate("switch", "far")
		m.checkCarriers()
		m.addPods("new", m.far)
	})
	m.step("switch another", func() {
		m.migrate("switch", "first")
		m.checkCarriers(m.first, m.far)
		m.addPods("new", m.first)
		m.checkMixedTraffic()
		m.stream(m.running["new-far"], m.running["on-second"])
		m.stream(m.running["on-far"], m.running["new-far"])
		m.checkRefused("flannel still serves second", "finish")
	})
	m.step("a pod of flannel's is released", m.checkHandOver)
	m.step("undo", func() {
		m.migrate("undo", "far")
		m.checkCarriers()
		m.addPods("back", m.far)
		m.checkOnBridge(m.running["back-far"], true)
		// For an uninstall, which e2e tries.
		m.must(mentions(m.far.Run("cat", filepath.Join(m.far.DataDir, "host.json")), "sharedIn", "/var/lib/cni/networks"))
		m.checkMixedTraffic()
	})
	m.step("switch all", func() {
		m.migrate("switch", "--all")
		m.checkCarriers(m.nodes...)
		m.twillPod("agent", m.far).Kill()
		m.checkRefused("kubectl delete daemonset -n kube-flannel kube-flannel-ds", "finish")
	})
	m.step("finish", m.finish)
	m.step("the bridges go with their last pods", m.drain)
}

func (m *migration) startOnFlannel() {
	networks := []netip.Prefix{netip.MustParsePrefix("10.244.0.0/16"), netip.MustParsePrefix("fd44::/56")}
	office := m.lab.Site("office", lab.Public, lab.DualStack())
	m.first, m.second, m.far = office.Host("first"), office.Host("second"), m.lab.Site("cloud", lab.OneToOne, lab.DualStack()).Host("far")
	m.outsider = m.lab.Site("web", lab.Public).Host("outsider")
	m.cluster = kube.Start(m.first, kube.Options{
		AllocateNodeCIDRs: true, PodCIDRs: networks, ProxyMode: kube.IPTables,
		ServiceCIDRs: []netip.Prefix{netip.MustParsePrefix("10.96.0.0/16"), netip.MustParsePrefix("fd96::/112")},
	})
	m.addServerNode(m.first)
	m.addNode(m.second)
	m.addNode(m.far)
	f := flannel.Install(m.cluster, networks)
	f.Start(m.first, flannel.IPTables)
	f.Start(m.second, flannel.IPTablesLegacy)
	f.Start(m.far, flannel.NFTables)
	m.first.Run("iptables-nft", "-P", "FORWARD", "DROP") // as Docker does
	m.far.Sysctl("ipv4/conf/all/rp_filter", "1")
	m.cluster.Kubectl("annotate", "node", "far", flannel.Key+"public-ip-overwrite="+m.far.PublicAddr().String(), flannel.Key+"node-public-ip="+m.far.Addr().String())
	m.cluster.WaitReady()
	m.launchWithHostPort()
	m.addPods("on", m.nodes...)
	m.running["ported"] = m.cluster.Pod("default", "ported")
	m.checkMixedTraffic()
}

func (m *migration) launchWithHostPort() {
	m.cluster.Apply(fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: ported}, spec: {nodeName: far, containers: [
		{name: main, image: %q, imagePullPolicy: Never, ports: [{containerPort: %d, hostPort: %d}]}]}}`, kube.Busybox, lab.EchoPort, flannelHostPort))
}

// addPods fails if one gets an address that another has.
func (m *migration) addPods(prefix string, nodes ...*lab.Host) {
	m.Helper()
	for _, h := range nodes {
		m.cluster.LaunchPod(prefix+"-"+h.Name, h)
	}
	for _, h := range nodes {
		pod := m.cluster.Pod("default", prefix+"-"+h.Name)
		for name, other := range m.running {
			if slices.ContainsFunc(pod.Addrs(), func(addr netip.Addr) bool { return slices.Contains(other.Addrs(), addr) }) {
				m.Fatalf("%s has %v, and %s has %v", pod.Name, pod.Addrs(), name, other.Addrs())
			}
		}
		m.running[prefix+"-"+h.Name] = pod
	}
}

func (m *migration) stream(from lab.Source, to lab.Endpoint) {
	for _, addr := range to.Addrs() {
		m.streams[fmt.Sprintf("%s to %s at %v", from.Net().Name, to.Net().Name, addr)] = lab.StartStream(from, to.Net().At(addr))
	}
}

// startStreams opens one connection of each kind, before twill is there.
func (m *migration) startStreams() {
	near, beside, far := m.running["on-first"], m.running["on-second"], m.running["on-far"]
	m.stream(near, beside)
	m.stream(near, far)
	m.stream(far, beside)
	m.stream(m.first, far)
	m.stream(near, m.outsider)
	service := m.cluster.Expose(far)
	lab.MustReach(m, beside, service)
	m.stream(beside, service.Net().At(service.Addrs()[0]))
	// kube-proxy masquerades these.
	lab.MustReach(m, m.first, service)
	m.stream(m.first, service)
	m.outsider.Nft(fmt.Sprintf("table ip client { chain out { type nat hook output priority -100; tcp dport %d dnat to %v:%d; }; }", lab.EchoPort, m.first.Addr(), service.NodePort))
	m.stream(m.outsider, far.At(m.first.Addr()))
}

func (m *migration) twill(args ...string) lab.Result {
	return m.first.Output(exec.Command(m.lab.Binary("twill"), append(args, "--kubeconfig", m.cluster.Kubeconfig)...))
}

// migrate tries again, since an agent that is still starting is a reason to refuse.
func (m *migration) migrate(args ...string) (output string) {
	m.Helper()
	m.eventually(func() error {
		result := m.twill(append([]string{"migrate"}, args...)...)
		if output = result.Stdout + result.Stderr; result.Err != nil {
			return fmt.Errorf("twill migrate %v: %w\n%s", args, result.Err, output)
		}
		return nil
	})
	return output
}

func (m *migration) checkRefused(why string, args ...string) {
	m.Helper()
	labels := func() string { return m.cluster.Kubectl("get", "nodes", "-o", "jsonpath={.items[*].metadata.labels}") }
	before, result := labels(), m.twill(append([]string{"migrate"}, args...)...)
	m.must(mentions(result.Stdout, "Refused", why))
	if after := labels(); result.Err == nil || after != before {
		m.Errorf("twill migrate %v ended with %v, and the labels went from %s to %s", args, result.Err, before, after)
	}
}

func (m *migration) checkDryRun() {
	plan := m.migrate("plan")
	m.Log("\n" + plan)
	m.must(mentions(plan, "--from-flannel --cluster-cidr 10.244.0.0/16,fd44::/56", "--node-external-ip "+m.far.PublicAddr().String(), "--iface "+m.far.Addr().String(), "twill migrate finish"))
	m.checkRefused("not-installed", "switch", "far")
	m.checkRefused("lie outside 10.9.0.0/16", "plan", "--net-conf", m.first.WriteFile("net-conf.json", "\ufeff{\"network\": \"10.9.0.0/16\",\r\n\"backend\": {\"type\": \"vxlan\"}}\r\n"))
}

func (m *migration) installBeside() {
	flags := regexp.MustCompile(`twill manifest (.*) --image`).FindStringSubmatch(m.migrate("plan"))[1]
	// With an MTU below flannel's, every older connection has to learn of it.
	m.cluster.Apply(m.cluster.Manifest(append(strings.Fields(flags), "--mtu", "1400", "--trust", netip.PrefixFrom(m.first.Addr(), 24).Masked().String())...))
	for _, h := range m.nodes {
		blocks := m.cluster.Kubectl("get", "node", h.Name, "-o", "jsonpath={.spec.podCIDRs[*]}")
		m.awaitStatus(h, func(s lab.Status) error {
			if !s.Ready || s.Migration.Stage != "standby" || s.Migration.FlannelPods == 0 || fmt.Sprint(s.Blocks) != "["+blocks+"]" || len(s.Problems) > 0 {
				return fmt.Errorf("want it to stand by with %s: %+v", blocks, s)
			}
			return nil
		})
	}
	m.eventually(func() error {
		return mentions(m.far.Twill("status").Stdout, m.far.PublicAddr().String()+":7351 (advertised)")
	})
	m.must(mentions(m.migrate("switch", "--all", "--dry-run"), "far would be switched"))
	m.checkCarriers()
	m.checkHealthy()
	// Where flannel routes directly, only those that open from now on survive.
	service := m.cluster.Expose(m.running["on-second"])
	lab.MustReach(m, m.first, service)
	m.stream(m.first, service)
	m.stream(m.first, m.running["on-second"])
	m.cluster.Apply("{apiVersion: twill.dev/v1alpha1, kind: ClusterCIDR, metadata: {name: later}, spec: {ipv4: 10.250.0.0/16, perNodeHostBits: 8}}")
	m.awaitLaterRange("Refused")
}

func (m *migration) awaitLaterRange(state string) {
	m.Helper()
	m.eventually(func() error {
		return mentions(m.cluster.Kubectl("get", "cc", "later", "-o", "jsonpath={.status.state}"), state)
	})
}

func (m *migration) checkHealthy() {
	m.Helper()
	m.eventually(func() error {
		return lab.ParseDiagnosis(m, m.twill("doctor", "--cluster", "-o", "json")).Healthy()
	})
}

// checkCarriers wants twill to carry the traffic between these nodes, and flannel all other.
func (m *migration) checkCarriers(switched ...*lab.Host) {
	m.Helper()
	for _, from := range m.nodes {
		for _, to := range m.nodes {
			for _, addr := range m.running[podName(to)].Addrs() {
				m.eventually(func() error {
					route := from.Run("ip", "route", "get", addr.String())
					if want := from != to && slices.Contains(switched, from) && slices.Contains(switched, to); strings.Contains(route, "dev twill") != want {
						return fmt.Errorf("%s has the route %s", from.Name, route)
					}
					return nil
				})
			}
		}
	}
	// The streams show it on the wire too.
	wrapped := m.lab.CountMatch(fmt.Sprintf("ip saddr %v ip daddr %v udp dport %d", m.first.PublicAddr(), m.far.PublicAddr(), flannel.Port))
	lab.MustReach(m, m.running["on-first"], m.running["on-far"])
	if count := wrapped.Read(); count.Packets == 0 != (slices.Contains(switched, m.first) && slices.Contains(switched, m.far)) {
		m.Errorf("flannel's VXLAN from first to far has carried %+v", count)
	}
}

// checkMixedTraffic sends between all pods, which must keep their addresses, and to the internet.
func (m *migration) checkMixedTraffic() {
	m.Helper()
	for _, from := range m.running {
		lab.MustReach(m, from, m.outsider)
		for _, to := range m.running {
			lab.MustReach(m, from, to)
			for i, addr := range to.Addrs() {
				if seen, want := lab.SeenAs(m, from, to.At(addr)), from.Addrs()[i]; seen != want {
					m.Errorf("%s sees %s as %v, want %v", to.Name, from.Name, seen, want)
				}
			}
		}
		for _, h := range m.nodes {
			lab.MustReach(m, h, from)
		}
	}
}

func (m *migration) checkOnBridge(pod *kube.Pod, want bool) {
	m.Helper()
	if route := pod.Node.Run("ip", "route", "get", pod.Addrs()[0].String()); strings.Contains(route, "dev cni0") != want {
		m.Errorf("the route to %s is %s", pod.Name, route)
	}
}

func leasesOf(h *lab.Host) string {
	return filepath.Join(h.Dir, "machine", "lib", "cni", "networks", "cbr0")
}

func isGone(path string) error {
	if _, err := os.Stat(path); !errors.Is(err, os.ErrNotExist) {
		return fmt.Errorf("%s is still there", path)
	}
	return nil
}

// checkHandOver has the runtime send twill the DEL for a pod that flannel started.
func (m *migration) checkHandOver() {
	hostPort := netip.AddrPortFrom(m.far.PublicAddr(), flannelHostPort)
	m.dialEcho(m.outsider, hostPort).Close()
	lease := filepath.Join(leasesOf(m.far), m.running["ported"].Addrs()[0].String())
	if isGone(lease) == nil {
		m.Fatal("the pod has no lease")
	}
	m.deletePods("ported")
	m.must(isGone(lease))
	if rules := m.far.Run("iptables-save", "-t", "nat"); strings.Contains(rules, fmt.Sprint(flannelHostPort)) {
		m.Errorf("portmap's rules are still there:\n%s", rules)
	}
	m.launchWithHostPort()
	m.running["ported"] = m.cluster.Pod("default", "ported")
	m.running["ported"].ServeEcho()
	m.checkOnBridge(m.running["ported"], false)
	m.dialEcho(m.outsider, hostPort).Close()
}

func (m *migration) deletePods(names ...string) {
	m.cluster.Kubectl(append([]string{"delete", "pod", "--timeout", kube.Patience.String()}, names...)...)
	for _, name := range names {
		delete(m.running, name)
	}
}

// leftOfFlannel returns the lines of a host's network that name something of flannel's.
func leftOfFlannel(h *lab.Host) string {
	state := h.Run("sh", "-c", "ip -brief link; ip route; ip -6 route; nft list ruleset; ls "+h.CNIConfDir)
	return strings.Join(regexp.MustCompile(`(?im)^.*(flannel|cni0|^(10.244|fd44).* via ).*$`).FindAllString(state, -1), "\n")
}

func (m *migration) finish() {
	m.cluster.Kubectl("delete", "daemonset", "-n", flannel.Namespace, flannel.DaemonSet, "--cascade=foreground")
	// With the wireguard backend, flanneld takes its link with it.
	m.first.Run("ip", "link", "delete", "flannel.1")
	if route := m.first.Run("ip", "route", "get", m.first.Status().Blocks[0].Addr().String()); !strings.HasPrefix(route, "local") {
		m.Errorf("the host's older connections have lost their address: %s", route)
	}
	m.migrate("finish")
	for _, h := range m.nodes {
		if left := leftOfFlannel(h); regexp.MustCompile(`flannel[.-]|POSTRTG| via `).MatchString(left) || !strings.Contains(left, "cni0") {
			m.Errorf("%s should have only the bridge and its rules:\n%s", h.Name, left)
		}
	}
	annotations := m.cluster.Kubectl("get", "node", "far", "-o", "jsonpath={.metadata.annotations}")
	if m.must(mentions(annotations, "twill.dev/node-external-ip", "twill.dev/iface")); strings.Contains(annotations, "backend-type") {
		m.Errorf("far has the annotations %s", annotations)
	}
	m.awaitLaterRange("Active")
	m.cluster.Kubectl("delete", "cc", "later", "--timeout", kube.Patience.String())
	m.first.WaitPath(m.second, "native")
	m.addPods("late", m.second)
	m.checkMixedTraffic()
	m.checkHealthy()
	m.checkRefused("flannel has been removed", "undo", "far")

	// As without flannel, nothing outside reaches a pod by its address.
	neighbour := m.second.Site.Host("neighbour")
	neighbour.Route(netip.MustParsePrefix("10.244.0.0/16"), m.second.Addr())
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	if _, err := neighbour.DialContext(ctx, "tcp", netip.AddrPortFrom(m.running["on-second"].Addrs()[0], lab.EchoPort).String()); err == nil {
		m.Error("a machine on the LAN has reached a pod on the bridge")
	}

	var longest time.Duration
	for _, name := range slices.Sorted(maps.Keys(m.streams)) {
		stats, err := m.streams[name].Stop()
		if longest = max(longest, stats.LongestStall); err != nil {
			m.Errorf("the connection from %s has not survived: %v", name, err)
		}
	}
	m.Logf("%d connections, of which the longest stall was %v", len(m.streams), longest)
}

func (m *migration) drain() {
	far := m.cluster.Node(m.far)
	far.PowerOff()
	far.PowerOn()
	m.deletePods("on-first", "on-second")
	m.awaitStatus(m.second, func(s lab.Status) error { return mentions(strings.Join(s.Problems, "\n"), "iptables-legacy-save") })
	m.second.Run("sh", "-ec", regexp.MustCompile(`iptables-legacy-save.*`).FindString(m.second.Status().Problems[0]))
	m.awaitStatus(m.second, func(s lab.Status) error {
		if rules := m.second.Run("sh", "-c", "iptables-legacy-save; ip6tables-legacy-save"); len(s.Problems) > 0 || strings.Contains(rules, "FLANNEL") {
			return fmt.Errorf("it has the problems %q, and the rules\n%s", s.Problems, rules)
		}
		return nil
	})
	for _, h := range m.nodes {
		m.eventually(func() error {
			if left := leftOfFlannel(h); left != "" {
				return fmt.Errorf("%s still has:\n%s", h.Name, left)
			}
			return isGone(leasesOf(h))
		})
	}
	m.running = map[string]*kube.Pod{"new-first": m.running["new-first"], "late-second": m.running["late-second"], "on-far": m.cluster.Pod("default", "on-far")}
	m.checkOnBridge(m.running["on-far"], false)
	m.checkMixedTraffic()
}
