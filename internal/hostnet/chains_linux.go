package hostnet

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/model"
)

// The table's sets of addresses, each of which exists for both families. All but
// the first two exist only on a trusted network.
const (
	setPods            = "pods"             // the cluster's pod ranges
	setBlocks          = "blocks"           // this node's blocks
	setTrusted         = "trusted"          // the trusted ranges
	setNeighbours      = "neighbours"       // the neighbours' addresses in them
	setRouted          = "routed"           // those of them that lie beyond a router
	setNeighbourBlocks = "neighbour_blocks" // the neighbours' blocks
	setProbes          = "probes"           // the neighbours' probe addresses
	setWards           = "wards"            // the blocks of the Windows neighbours that this node carries
	setStandIns        = "stand_ins"        // the mesh addresses in them that it answers for
	setActive          = "active"           // where unencrypted traffic has just gone
)

const (
	// setLinks holds the names of the trusted links.
	setLinks = "trusted_links"
	// These exist only where Kubernetes is followed. The map exists for both families.
	setCarriedPorts = "carried_ports"
	mapCarried      = "carried"
)

const (
	podLinks   = model.PodLinkPrefix + "*"
	vxlanLinks = model.VXLANLink + "*"
	// ownLinks matches the tunnel and the VXLAN links.
	ownLinks = "twill*"
)

// kubeMasqueradeMark is how kube-proxy asks for a packet to be masqueraded.
const kubeMasqueradeMark = 0x4000

// shape is all that the rules depend on. What changes while twill runs is in the sets.
type shape struct {
	mesh4, mesh6 netip.Addr
	trust        trustShape
	carries      bool
	redirects    bool
	flannel      flannelShape
}

// flannelShape is zero on a node that has nothing of flannel's.
type flannelShape struct {
	// runs says that pods' traffic may take any link, as it may with host-gw.
	runs            bool
	standby, bridge bool
}

// trustShape is zero off a trusted network.
type trustShape struct {
	on   bool
	port uint16
	vni  uint32
	// Where twill has no VXLAN link, the VNI may be another program's.
	vxlan4, vxlan6 bool
}

type chain struct {
	name string
	// hook is nil for a chain that others go to.
	hook     *nftables.ChainHook
	kind     nftables.ChainType
	priority nftables.ChainPriority
	rules    []rule
}

type rule struct {
	why   string
	exprs []expr.Any
}

type parts = [][]expr.Any

func newRule(why string, parts ...[]expr.Any) []rule {
	return []rule{{why: why, exprs: slices.Concat(parts...)}}
}

// perFamily makes one rule for IPv4 and one for IPv6, unless its parts are nil.
func perFamily(why string, build func(f family) parts) (rules []rule) {
	for _, f := range families {
		if p := build(f); p != nil {
			rules = append(rules, newRule(why, append(parts{f.match()}, p...)...)...)
		}
	}
	return rules
}

func filter(name string, hook *nftables.ChainHook, priority nftables.ChainPriority, rules ...[]rule) chain {
	return chain{name: name, hook: hook, kind: nftables.ChainTypeFilter, priority: priority, rules: slices.Concat(rules...)}
}

func nat(name string, priority nftables.ChainPriority, rules ...[]rule) chain {
	return chain{name: name, hook: nftables.ChainHookPostrouting, kind: nftables.ChainTypeNAT, priority: priority, rules: slices.Concat(rules...)}
}

func branch(name string, rules ...[]rule) chain {
	return chain{name: name, rules: slices.Concat(rules...)}
}

func when(condition bool, rules ...[]rule) []rule {
	if !condition {
		return nil
	}
	return slices.Concat(rules...)
}

// ifTrusted leaves rules out off a trusted network.
func (s shape) ifTrusted(rules ...[]rule) []rule { return when(s.trust.on, rules...) }

// chains is the whole rule set. Each chain settles pods' packets in its first few rules.
func (s shape) chains() []chain {
	return slices.Concat(s.arriving(), s.forwarding(), s.translating(), s.carrying(), s.redirecting(), s.leaving(), s.guardingVXLAN())
}

// arriving comes before conntrack and any address translation.
func (s shape) arriving() []chain {
	chains := []chain{
		filter("arriving", nftables.ChainHookPrerouting, *nftables.ChainPriorityRaw,
			newRule("", inputIs(podLinks), goTo("from_pod")),
			newRule("", inputIs(model.TunnelLink), goTo("from_tunnel")),
			s.ifTrusted(
				newRule("", inputIs(vxlanLinks), goTo("from_vxlan")),
				perFamily("native traffic from a neighbour", func(f family) parts {
					return parts{f.destinationIn(setBlocks, true), f.sourceIn(setNeighbourBlocks, true), linkIn(expr.MetaKeyIIFNAME, setLinks), count(), accept()}
				}),
				newRule("native traffic for a Windows neighbour", ipv4.match(), ipv4.destinationIn(setWards, true), ipv4.sourceIn(setNeighbourBlocks, true),
					linkIn(expr.MetaKeyIIFNAME, setLinks), count(), goTo("transit")),
				perFamily("only what VXLAN wraps is tracked", func(f family) parts {
					return s.ownVXLAN(f, f.sourceIn(setNeighbours, true), f.destinationIn(setTrusted, true), f.destinationIn(setPods, false), notrack(), accept())
				}),
			),
			newRule("", inputIs("lo"), accept()),
			when(s.flannel.runs, newRule("flannel still runs", accept())),
			when(s.flannel.bridge,
				perFamily("flannel's pods", func(f family) parts { return parts{inputIs(flannel.Bridge), f.sourceIn(setBlocks, true), accept()} }),
				newRule("their neighbour discovery", inputIs(flannel.Bridge), ipv6.match(), sourceIsLinkLocal(), accept()),
			),
			perFamily("pod addresses never come from outside", func(f family) parts { return parts{f.sourceIn(setPods, true), drop()} }),
			perFamily("outsiders reach pods only through Services and host ports", func(f family) parts {
				return parts{f.destinationIn(setPods, true), drop()}
			}),
		),
		branch("from_pod",
			newRule("neighbour discovery, which is never forwarded", ipv6.match(), sourceIsLinkLocal(), accept()),
			newRule("a pod may send only from its own address", noRouteBack(), drop()),
		),
		branch("from_tunnel",
			s.ifTrusted(newRule("for a Windows neighbour", ipv4.match(), ipv4.destinationIn(setWards, true), goTo("transit"))),
			perFamily("a peer may reach only this node's blocks; WireGuard has checked the source", func(f family) parts {
				return parts{f.destinationIn(setBlocks, false), drop()}
			}),
		),
	}
	if !s.trust.on {
		return chains
	}
	return append(chains, branch("from_vxlan",
		perFamily("", func(f family) parts {
			return parts{f.destinationIn(setBlocks, true), f.sourceIn(setNeighbourBlocks, true), accept()}
		}),
		newRule("from a Windows neighbour", ipv4.match(), ipv4.sourceIn(setWards, true), ipv4.destinationIn(setPods, true), goTo("transit")),
		newRule("for a Windows neighbour", ipv4.match(), ipv4.destinationIn(setWards, true), ipv4.sourceIn(setNeighbourBlocks, true), goTo("transit")),
		newRule("VXLAN carries nothing else", drop()),
	), branch("transit",
		newRule("", ipv4.match(), ipv4.destinationIn(setStandIns, true), accept()),
		newRule("with no state here, another neighbour can take over at any moment", notrack(), accept()),
	))
}

func (s shape) forwarding() []chain {
	chains := []chain{
		filter("forwarding", nftables.ChainHookForward, *nftables.ChainPriorityMangle,
			newRule("", isSYN(), goTo("clamp")),
			s.ifTrusted(newRule("", toUDPPort(s.trust.port), goTo("passing_vxlan"))),
		),
		branch("clamp",
			perFamily("fit TCP to the path", func(f family) parts { return parts{f.sourceIn(setPods, true), clampMSS(), accept()} }),
			perFamily("fit TCP to the path", func(f family) parts { return parts{f.destinationIn(setPods, true), clampMSS()} }),
		),
	}
	if !s.trust.on {
		return chains
	}
	return append(chains, branch("passing_vxlan",
		perFamily("masquerade would make this look like the node's own VXLAN", func(f family) parts {
			return parts{f.destinationIn(setTrusted, true), f.destinationIn(setPods, false), drop()}
		}),
	))
}

func (s shape) translating() []chain {
	toMesh := func(f family, match []expr.Any) parts {
		mesh := s.mesh4
		if f == ipv6 {
			mesh = s.mesh6
		}
		if !mesh.IsValid() {
			return nil
		}
		return parts{f.destinationIn(setPods, true), match, f.translateTo(mesh)}
	}
	return []chain{
		// Before other programs' masquerade, which on a native path would pick the link's address.
		nat("to_peers", *nftables.ChainPriorityNATSource-1,
			newRule("", outputIs("lo"), accept()),
			newRule("", outputIs(podLinks), accept()),
			when(s.flannel.bridge, newRule("", outputIs(flannel.Bridge), accept())),
			when(s.flannel.runs, perFamily("unlike kube-proxy's masquerade, this outlasts a change of link", func(f family) parts {
				return toMesh(f, slices.Concat(marked(kubeMasqueradeMark), unmark(kubeMasqueradeMark)))
			})),
			perFamily("peers accept only this node's blocks as a source", func(f family) parts { return toMesh(f, f.sourceIn(setBlocks, false)) }),
			s.ifTrusted(
				perFamily("masquerade for kube-proxy", func(f family) parts { return toMesh(f, marked(kubeMasqueradeMark)) }),
				perFamily("pods keep their address inside the cluster", func(f family) parts {
					return parts{f.destinationIn(setPods, true), f.keepSource()}
				}),
			),
		),
		nat("translate", *nftables.ChainPriorityNATSource,
			newRule("", outputIs("lo"), accept()),
			when(s.flannel.bridge, newRule("", outputIs(flannel.Bridge), accept())),
			when(!s.flannel.standby, perFamily("pods leave the cluster under the node's address", func(f family) parts {
				return parts{f.sourceIn(setPods, true), f.destinationIn(setPods, false), masquerade()}
			})),
		),
	}
}

// carrying comes after kube-proxy, whose Services may use the same addresses.
func (s shape) carrying() []chain {
	if !s.carries {
		return nil
	}
	const why = "the kubelet's port, and others, go over the mesh"
	chains := []chain{
		nat("carry_arriving", *nftables.ChainPriorityNATDest+10,
			perFamily(why, func(f family) parts {
				return parts{toTCPPortIn(setCarriedPorts), f.sourceIn(setPods, true), f.redirectBy(mapCarried)}
			}),
		),
		nat("carry_own", *nftables.ChainPriorityNATDest+10,
			newRule("twill's own connections never do", marked(model.BypassMark), accept()),
			perFamily(why, func(f family) parts { return parts{toTCPPortIn(setCarriedPorts), f.redirectBy(mapCarried)} }),
		),
	}
	chains[0].hook, chains[1].hook = nftables.ChainHookPrerouting, nftables.ChainHookOutput
	return chains
}

// leaving comes after translation, and holds whatever has become of the routes.
func (s shape) leaving() []chain {
	chains := []chain{filter("leaving", nftables.ChainHookPostrouting, *nftables.ChainPriorityNATSource+50,
		newRule("", outputIs(podLinks), accept()),
		newRule("", outputIs(model.TunnelLink), accept()),
		s.ifTrusted(
			newRule("", outputIs(vxlanLinks), goTo("to_vxlan")),
			perFamily("native traffic to a neighbour", func(f family) parts {
				return parts{f.destinationIn(setNeighbourBlocks, true), f.nextHopIn(setNeighbours), linkIn(expr.MetaKeyOIFNAME, setLinks), count(), goTo("unencrypted")}
			}),
			perFamily("", func(f family) parts { return s.ownVXLAN(f, f.destinationIn(setTrusted, true), goTo("wrapped")) }),
		),
		newRule("", outputIs("lo"), accept()),
		when(s.flannel.runs, newRule("flannel still runs", accept())),
		when(s.flannel.bridge, newRule("", outputIs(flannel.Bridge), accept())),
		perFamily("pod traffic never leaves in the clear", func(f family) parts { return parts{f.destinationIn(setPods, true), drop()} }),
		perFamily("pod addresses never leave the cluster", func(f family) parts { return parts{f.sourceIn(setPods, true), drop()} }),
	)}
	if !s.trust.on {
		return chains
	}
	return append(chains, branch("to_vxlan",
		perFamily("", func(f family) parts { return parts{f.destinationIn(setNeighbourBlocks, true), goTo("unencrypted")} }),
		newRule("VXLAN carries nothing else, such as the kernel's multicast reports", drop()),
	), branch("wrapped",
		perFamily("", func(f family) parts {
			return parts{f.nextHopIn(setNeighbours), linkIn(expr.MetaKeyOIFNAME, setLinks), accept()}
		}),
		perFamily("", func(f family) parts {
			return parts{f.destinationIn(setRouted, true), linkIn(expr.MetaKeyOIFNAME, setLinks), accept()}
		}),
		newRule("VXLAN never falls through to the default route when its link has gone", drop()),
	), branch("unencrypted",
		// A full set only ends the rule early, and the chain accepts all the same.
		perFamily("tell the agent which paths are in use", func(f family) parts {
			return parts{f.destinationIn(setProbes, false), f.noteDestination(setActive), accept()}
		}),
	))
}

// ownVXLAN puts a match for twill's VXLAN packets before rest.
func (s shape) ownVXLAN(f family, rest ...[]expr.Any) parts {
	if f == ipv4 && !s.trust.vxlan4 || f == ipv6 && !s.trust.vxlan6 {
		return nil
	}
	return append(parts{toUDPPort(s.trust.port), vniIs(s.trust.vni)}, rest...)
}

// guardingVXLAN lets other programs share the port. But a sender that can hand over many
// datagrams as one shows only the first one's VNI, so from pods none is let through.
func (s shape) guardingVXLAN() []chain {
	if !s.trust.vxlan4 && !s.trust.vxlan6 {
		return nil
	}
	const forged = "pods cannot forge VXLAN"
	return []chain{
		filter("wrapping", nftables.ChainHookOutput, *nftables.ChainPriorityRaw,
			perFamily("the outer packet has the inner one's mark, and must not be translated for it", func(f family) parts {
				return s.ownVXLAN(f, notrack())
			}),
		),
		filter("unwrapping", nftables.ChainHookInput, *nftables.ChainPriorityMangle,
			newRule("", toUDPPort(s.trust.port), goTo("to_vxlan_port")),
		),
		branch("to_vxlan_port",
			perFamily("", func(f family) parts {
				return parts{f.sourceIn(setNeighbours, true), linkIn(expr.MetaKeyIIFNAME, setLinks), goTo("from_neighbour")}
			}),
			newRule(forged, inputIs(podLinks), drop()),
			newRule(forged, inputIs(ownLinks), drop()),
			newRule(forged, inputIs("lo"), drop()),
			perFamily(forged, func(f family) parts { return parts{f.sourceIn(setPods, true), drop()} }),
			perFamily("twill's VXLAN comes only from neighbours", func(f family) parts { return s.ownVXLAN(f, drop()) }),
		),
		// A neighbour masquerades its pods, and stops only what they send straight to this port in a trusted range.
		branch("from_neighbour",
			newRule(forged, redirected(), drop()),
			perFamily(forged, func(f family) parts { return parts{f.destinationIn(setTrusted, false), drop()} }),
		),
	}
}
