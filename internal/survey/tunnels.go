package survey

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/model"
)

// This file judges the address that each node advertises, against its own and the others'.

const tunnelCheck = "tunnel addresses"

var (
	sharedSpace = netip.MustParsePrefix("100.64.0.0/10")
	tailscaleV6 = netip.MustParsePrefix("fd7a:115c:a1e0::/48")
)

func inVPNRange(addr netip.Addr) bool {
	return sharedSpace.Contains(addr) || tailscaleV6.Contains(addr)
}

// onVPN allows for the clouds and LANs that are numbered from 100.64.0.0/10 too. Tailscale's
// addresses have no subnet, and a cloud reports only its own.
func (n *node) onVPN(addr netip.Addr) bool {
	hasSubnet := slices.ContainsFunc(n.tunnels, func(t *tunnel) bool { return t.addr == addr && t.subnet.IsValid() && !t.subnet.IsSingleIP() })
	ordinary := sharedSpace.Contains(addr) && slices.Contains(n.Internal, addr) && (hasSubnet || n.cloud() != "")
	return inVPNRange(addr) && !ordinary
}

func (t *tunnel) onVPN() bool { return t.node.onVPN(t.addr) }

// strays says that nothing but the pod network's own guess speaks for the address.
func (t *tunnel) strays() bool {
	internal, known := t.family.first(t.node.Internal)
	if !known || t.chosen || slices.Contains(t.node.own(), t.addr) {
		return false
	}
	// A link commonly has several IPv6 addresses.
	return t.family == ipv4 || !netip.PrefixFrom(internal, 64).Contains(t.addr)
}

func all[T any](items []T, test func(T) bool) bool {
	return !slices.ContainsFunc(items, func(item T) bool { return !test(item) })
}

func those[T any](items []T, test func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return !test(item) })
}

func namesOf(tunnels []*tunnel) (names []model.NodeName) {
	for _, t := range tunnels {
		names = append(names, t.node.Name)
	}
	return distinct(names)
}

func (s *survey) checkTunnels() {
	var silent, nameless []model.NodeName
	var garbled evidence
	for _, n := range s.nodes {
		switch {
		case len(n.garbled) > 0:
			garbled.add(n.Name, "%s of %s", n.garbled[0], n.Name)
		case len(n.tunnels) == 0:
			silent = append(silent, n.Name)
		case len(n.Internal) == 0:
			nameless = append(nameless, n.Name)
		}
	}
	if len(garbled.nodes) > 0 {
		s.unknown(tunnelCheck, garbled.nodes, "an annotation holds no address of its family, such as "+garbled.lines[0])
	}
	if len(silent) > 0 {
		s.unknown(tunnelCheck, silent, "neither flannel nor Calico has recorded one: the network has not started there, or is another")
	}
	if len(nameless) > 0 {
		s.unknown(tunnelCheck, nameless, "there is no InternalIP to compare them with")
	}
	s.checkOverwrites()
	s.checkVPN()
	s.checkStrays()
	s.checkShared()
}

func (s *survey) checkOverwrites() {
	var e evidence
	for _, f := range families {
		for _, t := range tunnelsOf(s.nodes, f) {
			if t.overwrite.IsValid() && t.overwrite != t.addr {
				t.blamed = true
				e.add(t.node.Name, "%s: %s, but %s-overwrite is %s", t.node.Name, t, f.publicIP, t.overwrite)
			}
		}
	}
	s.find(OverwriteIgnored, e, "flannel still advertises an address that has been overwritten",
		"restart flannel on these nodes (in k3s, restart k3s): it reads the annotation only when it starts")
}

func (s *survey) checkVPN() {
	var astray []*tunnel
	var partly evidence
	for _, f := range families {
		tunnels := tunnelsOf(s.nodes, f)
		on := those(tunnels, (*tunnel).onVPN)
		if len(on) == len(tunnels) && !calicoNeedsNoVPN(tunnels) {
			continue
		}
		astray = append(astray, blame(those(on, (*tunnel).strays))...)
		on = those(on, func(t *tunnel) bool { return !t.blamed })
		off := those(tunnels, func(t *tunnel) bool { return !t.onVPN() })
		if len(on) == 0 || len(off) == 0 {
			continue
		}
		few, many, where, others := on, off, "on", "is not"
		if len(off) <= len(on) {
			few, many, where, others = off, on, "not on", "is"
		}
		for _, t := range blame(few) {
			partly.add(t.node.Name, "%s: %s, which is %s the VPN, while %s's %s %s", t.node.Name, t, where, many[0].node.Name, many[0].addr, others)
		}
	}
	s.findAstray(TunnelOnVPN, astray, "%s tunnels from an address in a VPN's range (Tailscale's), not from the node's InternalIP")
	s.find(PartlyOnVPN, partly, "some nodes tunnel over a VPN (Tailscale's range) and others do not, so each side is told an address that it may have no route to",
		"put every node's tunnel on the VPN, or none: with k3s's --flannel-iface, flanneld's --iface, or Calico's IP_AUTODETECTION_METHOD=interface=NAME. twill needs no VPN")
}

// calicoNeedsNoVPN tells a cluster that is all on a VPN by accident. Calico takes whichever
// interface it finds first, even where the nodes share a LAN. flannel follows the default route.
func calicoNeedsNoVPN(tunnels []*tunnel) bool {
	lans := map[netip.Prefix]bool{}
	for _, t := range tunnels {
		internal, _ := t.family.first(t.node.Internal)
		if t.node.network != byCalico || !t.strays() || inVPNRange(internal) || model.IsPublic(internal) {
			return false
		}
		lans[vicinity(internal)] = true
	}
	return len(lans) == 1
}

func blame(tunnels []*tunnel) []*tunnel {
	for _, t := range tunnels {
		t.blamed = true
	}
	return tunnels
}

func (s *survey) checkStrays() {
	var astray, unsure []*tunnel
	for _, f := range families {
		tunnels := tunnelsOf(s.nodes, f)
		if all(tunnels, (*tunnel).onVPN) {
			continue
		}
		holders := map[netip.Addr]int{}
		for _, t := range tunnels {
			holders[t.addr]++
		}
		strays := those(tunnels, (*tunnel).strays)
		common := tunnels[0].vicinity()
		together := all(tunnels, func(t *tunnel) bool { return common.Contains(t.addr) })
		public := all(tunnels, func(t *tunnel) bool { return model.IsPublic(t.addr) })
		for _, t := range strays {
			// A network that all the tunnels share may be the one that is meant for them.
			internal, _ := f.first(t.node.Internal)
			second := together && (len(strays) == len(tunnels) || !common.Contains(internal)) || public && !model.IsPublic(internal)
			if second && holders[t.addr] == 1 {
				unsure = append(unsure, t)
			} else {
				astray = append(astray, t)
			}
		}
	}
	s.findAstray(TunnelNotInternal, astray, "%s tunnels from an address that is not the node's InternalIP", shared(astray)...)
	blame(astray)
	if len(unsure) > 0 {
		t := unsure[0]
		s.unknown(tunnelCheck, namesOf(unsure), fmt.Sprintf("they are not the InternalIPs (on %s, %s), but all are on one network, which may be meant. If it is not, %s", t.node.Name, t, t.cure()))
	}
}

// findAstray reports tunnels that should be at their nodes' InternalIPs.
func (s *survey) findAstray(code diagnose.Code, tunnels []*tunnel, summary string, symptoms ...diagnose.Finding) {
	if len(tunnels) == 0 {
		return
	}
	var e, windows evidence
	for _, t := range tunnels {
		internal, _ := t.family.first(t.node.Internal)
		e.add(t.node.Name, "%s: %s, but its InternalIP is %s", t.node.Name, t, internal)
	}
	first := tunnels[0]
	for _, t := range tunnelsOf(s.nodes, first.family) {
		if t.node.windows() && !first.vicinity().Contains(t.addr) && !slices.Contains(tunnels, t) {
			windows.add(t.node.Name, "%s tunnels from %s, and is told to reach %s at %s", t.node.Name, t.addr, first.node.Name, first.addr)
		}
	}
	symptoms = append(symptoms, windows.finding(WindowsCutOff,
		"Windows tunnels only through the adapter of its own address, so its pods lose the pods on those nodes, and DNS if it runs there", first.cure())...)
	s.find(code, e, fmt.Sprintf(summary, first.node.network), first.cure()+". twill uses the link that probes prove", symptoms...)
}

// cure says how to make the pod network use the InternalIP.
func (t *tunnel) cure() string {
	internal, _ := t.family.first(t.node.Internal)
	switch {
	case t.node.network == byCalico:
		return fmt.Sprintf("set calicoNetwork.%s to {kubernetes: NodeInternalIP} in Calico's Installation (on RKE2, in rke2-calico's HelmChartConfig) or, without the operator, run "+
			"'kubectl -n kube-system set env daemonset/calico-node %s=kubernetes-internal-ip'. Setting node-ip alone does not move Calico", t.family.autodetect, t.family.autoMethod)
	case t.node.k3s.Program == "k3s":
		return fmt.Sprintf("give k3s --flannel-iface with the interface that has the InternalIP (on %s, %s), and restart it. --node-ip alone does not move flannel", t.node.Name, internal)
	}
	return fmt.Sprintf("give flanneld --iface with the interface that has the InternalIP, or run 'kubectl annotate --overwrite node %s %snode-%s=%s' and the like, and restart flannel",
		t.node.Name, flannel.Key, t.family.publicIP, internal)
}

func (s *survey) checkShared() {
	s.report.Findings = append(s.report.Findings, shared(slices.Concat(tunnelsOf(s.nodes, ipv4), tunnelsOf(s.nodes, ipv6)))...)
}

// shared finds the addresses that several of the tunnels have. Nodes behind one NAT may
// share its address if their WireGuard ports differ.
func shared(tunnels []*tunnel) []diagnose.Finding {
	holders := map[netip.AddrPort][]*tunnel{}
	for _, t := range tunnels {
		at := netip.AddrPortFrom(t.addr, t.port)
		holders[at] = append(holders[at], t)
	}
	var e evidence
	for _, t := range tunnels {
		if same := holders[netip.AddrPortFrom(t.addr, t.port)]; len(same) > 1 && same[0] == t {
			e.add("", "%s on each of %s", t, listed(namesOf(same), 4))
			e.nodes = append(e.nodes, namesOf(same)...)
		}
	}
	return e.finding(TunnelShared, "several nodes advertise the same tunnel address, so only one of them gets the traffic",
		"give each node an address of its own or, behind one NAT, its own forwarded port (ListenPort in flannel's wireguard backend). "+
			"Delete the Node of a machine that is gone. twill knows nodes by their keys, so they may share an address")
}
