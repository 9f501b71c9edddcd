package survey

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"slices"
	"strings"

	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/k3s"
	"github.com/twillnet/twill/internal/model"
)

// network is what carries a node's pod traffic.
type network string

const (
	byFlannel network = "flannel"
	byCalico  network = "Calico"

	calicoKey = "projectcalico.org/"
)

// family is IPv4 or IPv6, with the names that flannel and Calico give to its settings.
type family struct {
	bits                            int
	publicIP, backendData           string
	address, autodetect, autoMethod string
}

var (
	ipv4     = &family{32, "public-ip", "backend-data", "IPv4Address", "nodeAddressAutodetectionV4", "IP_AUTODETECTION_METHOD"}
	ipv6     = &family{128, "public-ipv6", "backend-v6-data", "IPv6Address", "nodeAddressAutodetectionV6", "IP6_AUTODETECTION_METHOD"}
	families = []*family{ipv4, ipv6}
)

func (f *family) has(addr netip.Addr) bool { return addr.BitLen() == f.bits }

func (f *family) first(addrs []netip.Addr) (netip.Addr, bool) {
	if i := slices.IndexFunc(addrs, f.has); i >= 0 {
		return addrs[i], true
	}
	return netip.Addr{}, false
}

// node is a Node with its annotations understood.
type node struct {
	Node
	// network is empty if it is neither of the two.
	network network
	// backend is flannel's.
	backend string
	k3s     k3s.Start
	tunnels []*tunnel
	// garbled are the annotations that should hold an address, and do not.
	garbled []string
}

// tunnel is where a node tells the others to send its pods' traffic.
type tunnel struct {
	node   *node
	family *family
	addr   netip.Addr
	// subnet is that of the link, which only Calico records.
	subnet netip.Prefix
	// overwrite is the address that flannel was told to advertise instead.
	overwrite netip.Addr
	// chosen says that an operator named the address or its interface.
	chosen bool
	// port is WireGuard's, and vni is VXLAN's.
	port uint16
	vni  int
	// blamed says that a finding explains the address, so that later checks need not.
	blamed bool
}

func interpret(facts []Node) []*node {
	nodes := make([]*node, len(facts))
	for i, n := range facts {
		nodes[i] = &node{Node: n, k3s: k3s.StartOf(n.Annotations)}
	}
	slices.SortFunc(nodes, func(a, b *node) int { return cmp.Compare(a.Name, b.Name) })
	flannelOff := slices.ContainsFunc(nodes, func(n *node) bool { return n.k3s.TurnsFlannelOff() })
	for _, n := range nodes {
		n.network = networkOf(n.Node, flannelOff)
		for _, f := range families {
			switch n.network {
			case byFlannel:
				n.readFlannel(f)
			case byCalico:
				n.readCalico(f)
			}
		}
	}
	return nodes
}

// networkOf allows for Canal, where flannel carries the traffic and both annotate, and for the
// annotations that a network leaves behind when it is replaced.
func networkOf(n Node, flannelOff bool) network {
	has := func(keys ...string) bool {
		return slices.ContainsFunc(keys, func(key string) bool { return n.Annotations[key] != "" })
	}
	onFlannel := !flannelOff && has(flannel.Key+ipv4.publicIP, flannel.Key+ipv6.publicIP)
	onCalico := has(calicoKey+ipv4.address, calicoKey+ipv6.address)
	switch up, said := strings.CutSuffix(n.NetworkReason, "IsUp"); {
	case said && up != "Flannel" && up != "Calico":
		return ""
	case onCalico && (!onFlannel || up == "Calico" || up != "Flannel" && has(calicoKey+"IPv4VXLANTunnelAddr", calicoKey+"IPv6VXLANTunnelAddr")):
		return byCalico
	case onFlannel:
		return byFlannel
	}
	return ""
}

// address reads an annotation, which Calico writes with the length of the subnet.
func (n *node) address(key string, f *family) (addr netip.Addr, subnet netip.Prefix) {
	text := strings.TrimSpace(n.Annotations[key])
	addr, _ = netip.ParseAddr(text)
	if prefix, err := netip.ParsePrefix(text); err == nil {
		addr, subnet = prefix.Addr(), prefix.Masked()
	}
	switch {
	case text == "" || addr.IsUnspecified(): // flannel's word for a family that is off
	case !f.has(addr) || addr.Zone() != "" || addr.Is4In6():
		n.garbled = append(n.garbled, key)
	default:
		return addr, subnet
	}
	return netip.Addr{}, netip.Prefix{}
}

func (n *node) readFlannel(f *family) {
	n.backend = strings.TrimSpace(n.Annotations[flannel.Key+"backend-type"])
	addr, _ := n.address(flannel.Key+f.publicIP, f)
	if !addr.IsValid() {
		return
	}
	overwrite, _ := n.address(flannel.Key+f.publicIP+"-overwrite", f)
	named, _ := n.address(flannel.Key+"node-"+f.publicIP, f)
	var data struct {
		Port uint16
		VNI  int
	}
	_ = json.Unmarshal([]byte(n.Annotations[flannel.Key+f.backendData]), &data) // host-gw has none
	n.tunnels = append(n.tunnels, &tunnel{
		node: n, family: f, addr: addr, overwrite: overwrite, port: data.Port, vni: data.VNI,
		chosen: addr == overwrite || addr == named || n.k3s.Args.Last("--flannel-iface") != "",
	})
}

func (n *node) readCalico(f *family) {
	if addr, subnet := n.address(calicoKey+f.address, f); addr.IsValid() {
		n.tunnels = append(n.tunnels, &tunnel{node: n, family: f, addr: addr, subnet: subnet})
	}
}

// tunnelsOf returns those of one family that no finding explains yet.
func tunnelsOf(nodes []*node, f *family) (tunnels []*tunnel) {
	for _, n := range nodes {
		for _, t := range n.tunnels {
			if t.family == f && !t.blamed {
				tunnels = append(tunnels, t)
			}
		}
	}
	return tunnels
}

// own returns the addresses by which Kubernetes knows it.
func (n *node) own() []netip.Addr { return slices.Concat(n.Internal, n.External) }

func (n *node) windows() bool { return n.Labels["kubernetes.io/os"] == "windows" }

// cloud names its provider. k3s and RKE2 stand in for one where there is none.
func (n *node) cloud() string {
	if name, _, ok := strings.Cut(n.ProviderID, "://"); ok && name != "k3s" && name != "rke2" {
		return name
	}
	return ""
}

func (n *node) describe() diagnose.Node {
	d := diagnose.Node{Name: n.Name, Tested: true, Windows: n.windows(), Zone: model.OneLine(n.Labels["topology.kubernetes.io/zone"])}
	for _, addr := range n.Internal {
		d.Local = append(d.Local, netip.PrefixFrom(addr, addr.BitLen()))
	}
	for _, t := range n.tunnels {
		if t.subnet.IsValid() {
			d.Local = slices.DeleteFunc(d.Local, func(p netip.Prefix) bool { return p.Addr() == t.addr })
			d.Local = append(d.Local, netip.PrefixFrom(t.addr, t.subnet.Bits()))
		}
		if t.port != 0 && model.IsPublic(t.addr) && !d.Endpoint.IsValid() {
			d.Endpoint = netip.AddrPortFrom(t.addr, t.port)
		}
	}
	return d
}

// String gives the annotation, which is where a reader can see it too.
func (t *tunnel) String() string {
	if t.node.network == byCalico {
		return calicoKey + t.family.address + " is " + t.addr.String()
	}
	return flannel.Key + t.family.publicIP + " is " + t.addr.String()
}
