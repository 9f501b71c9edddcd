// Package plan decides how a host should be set up, from the view and the proved
// paths. It does no I/O.
package plan

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/twillnet/twill/internal/links"
	"github.com/twillnet/twill/internal/model"
)

// Host is everything that twill wants of a host's network.
type Host struct {
	// Addresses are the node's mesh addresses.
	Addresses []netip.Addr
	// MTU is that of pods and of the tunnel link.
	MTU int
	// PodRanges are the whole cluster's, and Blocks are this node's.
	PodRanges, Blocks []netip.Prefix
	// Open are the blocks that take new pods, the best first, as of Revision.
	Open     []netip.Prefix
	Revision model.Revision
	// Lingering are former mesh addresses. Routes that have one as their source would go with it.
	Lingering []netip.Addr
	// Routes lead to peers' blocks, in order of prefix.
	Routes []Route
	// Carried maps the addresses for which TCP to CarriedPorts goes elsewhere: a peer's
	// InternalIP to its mesh address, and this node's mesh address to its InternalIP.
	Carried      map[netip.Addr]netip.Addr
	CarriedPorts []uint16
	// Doors lead from ports on the mesh addresses to API servers, and Detours to other nodes' doors.
	Doors, Detours Redirects
	// Trusted is nil unless the host is on a trusted network.
	Trusted *Trusted
	// Stage says how much of the host is still flannel's.
	Stage model.Stage
}

// Route leads to a peer's block.
type Route struct {
	Prefix netip.Prefix
	MTU    int
	// Kind is model.PathNative, model.PathVXLAN, or empty for the tunnel.
	Kind model.PathKind
	// Via is the next hop: a Neighbour's Addr if native, and one of its VXLANAddrs if VXLAN.
	Via netip.Addr
}

// Input is what a plan is made from.
type Input struct {
	Self   model.NodeID
	View   *model.View
	Offers []links.Offer
	// Addresses are all that the host has, and Networks those that it is on.
	Addresses []netip.Addr
	Networks  []netip.Prefix
	// MTU is the most that the operator wants for pods, or zero.
	MTU int
	// PathMTU holds the MTU of the encrypted path to each peer that has had one.
	PathMTU    map[model.NodeID]int
	Neighbours map[model.NodeID]model.Neighbour
	// Detours have the best API server first.
	Detours []model.Detour
}

// Widest returns the largest MTU that any encrypted path can have, and that any path can.
func (in Input) Widest() (tunnel, overall int) {
	for _, o := range in.Offers {
		if o.Link.Kind == links.Holder {
			continue
		}
		tunnel = max(tunnel, model.TunnelMTU(model.Payload(o.Link.MTU, o.Addr)))
		if model.Covers(in.View.Ranges.Trust.Ranges, o.Addr) {
			overall = max(overall, min(o.Link.MTU, model.MaxMTU))
		}
	}
	if tunnel == 0 { // no link is up yet
		tunnel = model.TunnelMTU(model.Payload(model.StandardMTU, netip.IPv4Unspecified()))
	}
	return tunnel, max(tunnel, overall)
}

// For returns the plan for a node.
func For(in Input) Host {
	self := in.View.Nodes[in.Self]
	tunnelMTU, mtu := in.Widest()
	if in.MTU != 0 {
		mtu = min(mtu, in.MTU)
	}
	host := Host{Addresses: self.Addresses, MTU: mtu, PodRanges: in.View.Ranges.Pods, Blocks: self.Prefixes(), Trusted: in.trusted()}
	host.Revision, host.Stage = self.Revision, self.Stage
	for _, b := range slices.SortedStableFunc(slices.Values(self.Blocks), func(a, b model.Block) int { return a.Rank - b.Rank }) {
		if b.Rank != model.Closed {
			host.Open = append(host.Open, b.Prefix)
		}
	}
	host.Carried, host.CarriedPorts = in.carriedAddresses(), in.View.Ranges.CarriedPorts
	host.Doors, host.Detours = in.redirects()
	for _, node := range in.View.Nodes {
		if self.Stage.LeavesToFlannel(node.Stage) {
			continue
		}
		for _, block := range node.Blocks {
			if node.Windows && in.isOverlayNeighbour(node.ID) && block.Prefix.Addr().Is4() {
				block.Carrier = node.ID
			} else if node.ID == in.Self || block.Carrier == in.Self || !in.View.RunsTunnel(block.Carrier) {
				continue
			}
			// Until a path is measured the route hopes for the best, as a TCP
			// connection can shrink its packets later, but never grow them.
			route := Route{Prefix: block.Prefix, MTU: min(tunnelMTU, cmp.Or(in.PathMTU[block.Carrier], tunnelMTU))}
			if host.Trusted != nil {
				in.takeShortcut(&route, block.Carrier)
			}
			route.MTU = min(route.MTU, mtu)
			host.Routes = append(host.Routes, route)
		}
	}
	slices.SortFunc(host.Routes, func(a, b Route) int { return a.Prefix.Compare(b.Prefix) })
	return host
}

// carriedAddresses leaves out an InternalIP on the host's own networks, where it is
// either reached directly or means another host.
func (in Input) carriedAddresses() map[netip.Addr]netip.Addr {
	carried := map[netip.Addr]netip.Addr{}
	elsewhere := slices.Concat(in.Networks, in.View.Ranges.Pods, in.View.Ranges.Services)
	for id, node := range in.View.Nodes {
		for _, internal := range node.Internal {
			theirs, ours := meshLike(node.Addresses, internal), meshLike(in.View.Nodes[in.Self].Addresses, internal)
			switch {
			case !theirs.IsValid() || !ours.IsValid():
			case id != in.Self && in.View.Nodes[in.Self].Stage.LeavesToFlannel(node.Stage):
			case node.Windows && in.isOverlayNeighbour(id):
				if node.Presence.Overlay.Carrier == in.Self && theirs.Is4() {
					carried[theirs] = node.Presence.Overlay.Address // its host has no mesh address, so this one answers
				}
			case id == in.Self && slices.Contains(in.Addresses, internal):
				carried[ours] = internal // for programs that listen there alone
			case id != in.Self && !model.Covers(elsewhere, internal):
				carried[internal] = theirs
			}
		}
	}
	return carried
}

// Carried returns, for each node, the prefixes that it may send from and that are sent to it.
func Carried(view *model.View) map[model.NodeID][]netip.Prefix {
	carried := make(map[model.NodeID][]netip.Prefix, len(view.Nodes))
	for _, node := range view.Nodes {
		for _, block := range node.Blocks {
			if view.RunsTunnel(block.Carrier) {
				carried[block.Carrier] = append(carried[block.Carrier], block.Prefix)
			}
		}
	}
	for _, prefixes := range carried {
		slices.SortFunc(prefixes, netip.Prefix.Compare)
	}
	return carried
}

// Source returns the mesh address of a prefix's family, if the node has one.
func (h Host) Source(prefix netip.Prefix) netip.Addr { return meshLike(h.Addresses, prefix.Addr()) }

func meshLike(mesh []netip.Addr, like netip.Addr) netip.Addr {
	for _, addr := range mesh {
		if addr.Is4() == like.Is4() {
			return addr
		}
	}
	return netip.Addr{}
}
