//go:build linux

// Package flannel stands in for flanneld on a cluster of lab/kube.
//
// It is model-written from flannel's documentation and source. It sets up what flanneld's vxlan
// backend does with DirectRouting: links, routes, rules and annotations. The pods are started by the
// real bridge, host-local and portmap plugins, with the config that flannel's own plugin gives them.
package flannel

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/twillnet/twill/lab"
	"github.com/twillnet/twill/lab/kube"
)

// Names and numbers of a default install.
const (
	Namespace = "kube-flannel"
	DaemonSet = "kube-flannel-ds"
	Port      = 8472
	Key       = "flannel.alpha.coreos.com/"
)

// Rules says where flanneld keeps them.
type Rules string

// The places. The first two are programs.
const (
	IPTables       Rules = "iptables-nft"
	IPTablesLegacy Rules = "iptables-legacy"
	NFTables       Rules = "nftables"
)

// Flannel is one cluster's.
type Flannel struct {
	cluster  *kube.Cluster
	networks []netip.Prefix
	nodes    []node
}

type node struct {
	*lab.Host
	blocks []netip.Prefix
	mac    string
}

// Install applies flannel's ConfigMap, and a DaemonSet whose pods only sleep. networks has IPv4 and IPv6.
func Install(c *kube.Cluster, networks []netip.Prefix) *Flannel {
	netConf := fmt.Sprintf(`{"Network": "%v", "EnableIPv6": true, "IPv6Network": "%v", "Backend": {"Type": "vxlan", "DirectRouting": true}}`, networks[0], networks[1])
	c.Apply(fmt.Sprintf(`{apiVersion: v1, kind: Namespace, metadata: {name: %[1]s}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: kube-flannel-cfg, namespace: %[1]s}, data: {net-conf.json: %[2]q}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: %[3]s, namespace: %[1]s}
spec:
  selector: {matchLabels: {app: flannel}}
  template:
    metadata: {labels: {app: flannel}}
    spec:
      hostNetwork: true
      terminationGracePeriodSeconds: 1
      tolerations: [{operator: Exists}]
      containers:
        - {name: kube-flannel, image: %[4]q, command: [sh, -c, exec sleep 86400, /opt/bin/flanneld], args: [--ip-masq, --kube-subnet-mgr]}
      volumes: [{name: flannel-cfg, configMap: {name: kube-flannel-cfg}}]
`, Namespace, netConf, DaemonSet, kube.Busybox))
	return &Flannel{cluster: c, networks: networks}
}

// Start does what flanneld does when it starts on a node, and what it then does on the others.
func (f *Flannel) Start(h *lab.Host, rules Rules) {
	t := h.Lab().T()
	t.Helper()
	n := node{Host: h, mac: fmt.Sprintf("0e:2a:00:00:00:%02x", len(f.nodes)+1)}
	lab.Eventually(t, kube.Patience, func() error {
		return json.Unmarshal([]byte(f.cluster.Kubectl("get", "node", h.Name, "-o", "jsonpath={.spec.podCIDRs}")), &n.blocks)
	})
	h.Sysctl("ipv4/ip_forward", "1")
	h.Sysctl("ipv6/conf/all/forwarding", "1")
	for i, block := range n.blocks {
		n.script("ip link add %[1]s address %[2]s mtu %[6]d type vxlan id 1 dstport %[3]d local %[4]v dev eth0 nolearning; ip address add %[5]v dev %[1]s nodad; ip link set %[1]s up",
			linkFor(block), n.mac, Port, h.Addrs()[i], block.Addr(), []int{1450, 1430}[i])
		n.addRules(rules, f.networks[i], block)
	}
	for _, other := range f.nodes {
		n.addPeer(other)
		other.addPeer(n)
	}
	f.nodes = append(f.nodes, n)

	data := fmt.Sprintf(`{"VNI":1,"VtepMAC":%q}`, n.mac)
	annotations := []string{"kube-subnet-manager=true", "backend-type=vxlan", "backend-data=" + data, "backend-v6-data=" + data,
		"public-ip=" + h.PublicAddrs()[0].String(), "public-ipv6=" + h.PublicAddrs()[1].String()}
	for i := range annotations {
		annotations[i] = Key + annotations[i]
	}
	f.cluster.Kubectl(slices.Concat([]string{"annotate", "--overwrite", "node", h.Name}, annotations)...)

	h.InstallPlugins("bridge", "host-local", "portmap", "loopback")
	h.WriteFile("cni-conf/10-flannel.conflist", fmt.Sprintf(`{"name": "cbr0", "cniVersion": "0.3.1", "plugins": [
  {"type": "bridge", "hairpinMode": true, "isDefaultGateway": true, "isGateway": true, "ipMasq": false, "mtu": 1430,
   "ipam": {"type": "host-local", "ranges": [[{"subnet": "%v"}], [{"subnet": "%v"}]], "routes": [{"dst": "%v"}, {"dst": "%v"}]}},
  {"type": "portmap", "capabilities": {"portMappings": true}}]}`, n.blocks[0], n.blocks[1], f.networks[0], f.networks[1]))
}

func linkFor(block netip.Prefix) string {
	if block.Addr().Is4() {
		return "flannel.1"
	}
	return "flannel-v6.1"
}

func (n node) script(format string, args ...any) { n.Run("sh", "-ec", fmt.Sprintf(format, args...)) }

func (n node) addPeer(peer node) {
	for i, block := range peer.blocks {
		if n.Site == peer.Site {
			n.script("ip route add %v via %v dev eth0", block, peer.Addrs()[i])
			continue
		}
		n.script("ip neighbour add %[1]v lladdr %[2]s dev %[3]s nud permanent; bridge fdb add %[2]s dev %[3]s dst %[4]v self permanent; ip route add %[5]v via %[1]v dev %[3]s onlink",
			block.Addr(), peer.mac, linkFor(block), peer.PublicAddrs()[i], block)
	}
}

func (n node) addRules(rules Rules, network, block netip.Prefix) {
	family, table, program, multicast := "ip", "flannel-ipv4", string(rules), "224.0.0.0/4"
	if network.Addr().Is6() {
		family, table, program, multicast = "ip6", "flannel-ipv6", strings.Replace(program, "ip", "ip6", 1), "ff00::/8"
	}
	if rules == NFTables {
		n.Nft(fmt.Sprintf(`table %[1]s %[2]s {
	chain postrtg {
		type nat hook postrouting priority srcnat
		meta mark 0x4000 return
		%[1]s saddr %[4]v %[1]s daddr %[3]v return
		%[1]s saddr %[3]v %[1]s daddr %[4]v return
		%[1]s saddr != %[3]v %[1]s daddr %[4]v return
		%[1]s saddr %[3]v %[1]s daddr != %[5]s masquerade fully-random
		%[1]s saddr != %[3]v %[1]s daddr %[3]v masquerade fully-random
	}
}`, family, table, network, block, multicast))
		return
	}
	n.script(`masq() { %[1]s -t nat -A "$@" -m comment --comment 'flanneld masq'; }
forward() { %[1]s -A "$@" -m comment --comment 'flanneld forward'; }
%[1]s -t nat -N FLANNEL-POSTRTG
masq POSTROUTING -j FLANNEL-POSTRTG
masq FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 -j RETURN
masq FLANNEL-POSTRTG -s %[3]v -d %[2]v -j RETURN
masq FLANNEL-POSTRTG -s %[2]v -d %[3]v -j RETURN
masq FLANNEL-POSTRTG ! -s %[2]v -d %[3]v -j RETURN
masq FLANNEL-POSTRTG -s %[2]v ! -d %[4]s -j MASQUERADE --random-fully
masq FLANNEL-POSTRTG ! -s %[2]v -d %[2]v -j MASQUERADE --random-fully
%[1]s -N FLANNEL-FWD
forward FORWARD -j FLANNEL-FWD
forward FLANNEL-FWD -s %[2]v -j ACCEPT
forward FLANNEL-FWD -d %[2]v -j ACCEPT`, program, network, block, multicast)
}
