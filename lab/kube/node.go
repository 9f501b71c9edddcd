//go:build linux

package kube

import (
	"cmp"
	"crypto/x509/pkix"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/twillnet/twill/lab"
)

// ControlPlane is the key of the label and the taint that kubeadm gives such nodes.
const ControlPlane = "node-role.kubernetes.io/control-plane"

const containerdSocket = "/run/containerd/containerd.sock"

// Lowering a process's OOM score takes a capability that root lacks in many containers, so all
// three daemons are told not to.
const containerdConfig = `version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "` + pause + `"
  restrict_oom_score_adj = true
  disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "/opt/cni/bin"
  conf_dir = "/etc/cni/net.d"
`

// The kubelet sees the real machine's disk and memory, so it must evict and collect nothing.
const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://` + containerdSocket + `
authentication: {x509: {clientCAFile: %q}}
clusterDNS: [%q]
clusterDomain: cluster.local
resolvConf: ""
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
maxOpenFiles: %d
volumePluginDir: /var/lib/kubelet/volumeplugins
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: "0%%", nodefs.available: "0%%", nodefs.inodesFree: "0%%", imagefs.available: "0%%"}
nodeStatusUpdateFrequency: 2s
nodeLeaseDurationSeconds: %d
`

// NodeOptions describe a node. The zero value is a working one.
type NodeOptions struct {
	// IPs are the kubelet's --node-ip, one for each family. They default to the host's addresses.
	IPs []netip.Addr
	// APIServer is the URL that the kubelet and kube-proxy dial. It defaults to the public one.
	APIServer string
	// ControlPlane gives the node the label and the taint of that name.
	ControlPlane bool
	// Images are archives that the node has imported before its kubelet starts.
	Images []string
	// Heartbeat is how often the kubelet renews its Lease, in whole seconds. It defaults to 10.
	Heartbeat time.Duration
}

// A Node is a lab host that runs containerd, a kubelet and kube-proxy. These and their pods see
// the host's folders at /etc/cni/net.d, /opt/cni/bin and /var/lib/twill. What the lab starts on
// the host itself, twill included, shares their network but sees none of their mounts.
type Node struct {
	*lab.Host
	// Kubeconfig is the kubelet's, which it reads at each start.
	Kubeconfig string

	cluster        *Cluster
	options        NodeOptions
	machine        *machine
	kubelet, proxy *lab.Process
	installed      bool // its disk has the images
}

// AddNode makes a host a node of the same name, and waits until it has registered. It becomes
// Ready when the host has a CNI configuration.
func (c *Cluster) AddNode(h *lab.Host, options NodeOptions) *Node {
	c.t.Helper()
	if options.IPs == nil {
		options.IPs = h.Addrs()
	}
	options.APIServer = cmp.Or(options.APIServer, URL(c.Host.PublicAddr()))
	options.Heartbeat = cmp.Or(options.Heartbeat, 10*time.Second)
	n := &Node{Host: h, cluster: c, options: options}
	identity := pkix.Name{CommonName: "system:node:" + n.Name, Organization: []string{"system:nodes"}}
	n.Kubeconfig = c.writeKubeconfig("kubelet-"+n.Name, options.APIServer, identity)
	c.nodes[h.Name] = n
	c.t.Cleanup(n.showPodLogs)
	n.PowerOn()
	return n
}

// RestartKubelet restarts the kubelet, which registers the Node again if it was deleted. Any
// addresses replace its --node-ip. kube-proxy restarts too, as either change would end it.
func (n *Node) RestartKubelet(ips ...netip.Addr) {
	n.cluster.t.Helper()
	if len(ips) > 0 {
		n.options.IPs = ips
	}
	n.machine.stop("kube-proxy", n.proxy)
	n.machine.stop("kubelet", n.kubelet)
	n.startKubelet()
	n.FinishBoot()
}

func (n *Node) startContainerd() {
	n.cluster.t.Helper()
	containerd := n.machine.start("containerd", "--config", n.WriteFile("machine/containerd.toml", containerdConfig))
	n.cluster.await(func() error {
		_, err := os.Stat(n.machine.path(containerdSocket))
		return err
	}, containerd)
}

func (n *Node) startKubelet() {
	c := n.cluster
	c.t.Helper()
	var files syscall.Rlimit
	c.must("reading the limit on open files", syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files))
	config := fmt.Sprintf(kubeletConfig, c.path("ca.crt"), c.DNSAddr(), files.Max, 4*n.options.Heartbeat/time.Second)
	n.kubelet = n.machine.start("kubelet",
		"--config", n.WriteFile("machine/kubelet.yaml", config),
		"--kubeconfig", n.Kubeconfig,
		"--node-ip", commas(n.options.IPs), "--oom-score-adj=0")
}

// FinishBoot waits until the node has registered, and starts kube-proxy.
func (n *Node) FinishBoot() {
	c := n.cluster
	c.t.Helper()
	// kube-proxy needs the node's address, and backs off if it has to ask twice.
	c.await(func() error {
		result := c.TryKubectl("get", "node", n.Name, "-o", "jsonpath={.status.addresses[0].address}")
		if result.Err == nil && result.Stdout != n.options.IPs[0].String() {
			return fmt.Errorf("node %s has the address %q", n.Name, result.Stdout)
		}
		return result.Err
	}, n.kubelet)
	if n.options.ControlPlane {
		c.Kubectl("taint", "node", n.Name, "--overwrite", ControlPlane+":NoSchedule")
		c.Kubectl("label", "node", n.Name, "--overwrite", ControlPlane+"=")
	}
	n.startProxy()
}

func (n *Node) startProxy() {
	c := n.cluster
	c.t.Helper()
	n.proxy = n.machine.start("kube-proxy",
		"--kubeconfig", c.writeKubeconfig("proxy-"+n.Name, n.options.APIServer, pkix.Name{CommonName: "system:kube-proxy"}),
		"--proxy-mode", string(c.options.ProxyMode), "--cluster-cidr", commas(c.options.PodCIDRs), "--oom-score-adj=0",
		// The size of the conntrack table is machine-wide.
		"--conntrack-max-per-core=0")
	// Its rules are the sign, as the node may have no way to the address behind the one Service.
	list := map[ProxyMode][]string{NFTables: {"nft", "list", "table", "ip", "kube-proxy"}, IPTables: {"iptables-save"}}[c.options.ProxyMode]
	c.await(func() error {
		if rules := n.Output(exec.Command(list[0], list[1:]...)); !strings.Contains(rules.Stdout, "default/kubernetes") {
			return fmt.Errorf("kube-proxy has made no rules on %s: %s", n.Name, rules.Stderr)
		}
		return nil
	}, n.proxy)
}

// ImportImages loads an image archive into the node's containerd.
func (n *Node) ImportImages(archive string) {
	n.cluster.t.Helper()
	n.machine.run(ctr("images", "import", archive)...)
}

// TagImage gives an image a further name.
func (n *Node) TagImage(name, further string) {
	n.cluster.t.Helper()
	n.machine.run(ctr("images", "tag", name, further)...)
}

// RemoveImage takes a name from an image, so that no further container starts from it.
func (n *Node) RemoveImage(name string) {
	n.cluster.t.Helper()
	n.machine.run(ctr("images", "remove", name)...)
}

func ctr(args ...string) []string { return append([]string{"ctr", "--namespace", "k8s.io"}, args...) }

// showPodLogs gives a failed test the end of each container's log.
func (n *Node) showPodLogs() {
	const lines = 80
	t := n.cluster.t
	if !t.Failed() {
		return
	}
	root := filepath.Join(logDir(n.Host), "pods") + "/"
	paths, _ := filepath.Glob(root + "*/*/*.log") // fails only for a bad pattern
	for _, path := range paths {
		if log, err := os.ReadFile(path); err == nil {
			t.Logf("log of %s on %s:\n%s", strings.TrimPrefix(path, root), n.Name, lab.Tail(string(log), lines))
		}
	}
}
