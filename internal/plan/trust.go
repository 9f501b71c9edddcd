package plan

import (
	"bytes"
	"cmp"
	"net/netip"
	"slices"

	"github.com/twillnet/twill/internal/links"
	"github.com/twillnet/twill/internal/model"
)

// Trusted is the part of the plan that lets traffic go unencrypted.
type Trusted struct {
	model.Trust
	// Links are those with an address in a trusted range.
	Links []string
	// MAC and MTU are those of the VXLAN link.
	MAC model.MAC
	MTU int
	// ProbeAddrs are this node's own probe addresses, which must be local.
	ProbeAddrs []netip.Addr
	// Neighbours are in order of address.
	Neighbours []Neighbour
	// Wards are the blocks of the Windows neighbours whose traffic this node carries to and from the mesh, in order.
	Wards []netip.Prefix
}

// Neighbour is a peer that has proved, by an authenticated probe, that it is at an
// address in a trusted range. Unencrypted traffic is accepted from such peers
// alone, from before this node itself sends them any.
type Neighbour struct {
	Addr netip.Addr
	// Link is the one that leads to Addr. OnLink says that no router lies between.
	Link   string
	OnLink bool
	MAC    model.MAC
	Blocks []netip.Prefix
	// VXLANAddrs, one for each family, are always routed through the VXLAN link.
	VXLANAddrs []netip.Addr
	// NativeAddr is always routed unwrapped, via Addr. It is zero unless OnLink, and
	// the peer has a block of Addr's family.
	NativeAddr netip.Addr
}

// probeAddrs returns one probe address for each family of a node's.
func probeAddrs(n model.Node, probeAddr func(netip.Prefix) netip.Addr) (addrs []netip.Addr) {
	for _, mesh := range n.Addresses {
		if block, ok := model.FirstBlock(n.Prefixes(), mesh); ok {
			addrs = append(addrs, probeAddr(block))
		}
	}
	return addrs
}

func (in Input) trusted() *Trusted {
	self := in.View.Nodes[in.Self]
	t := &Trusted{Trust: in.View.TrustOf(in.Self), MAC: in.Self.VXLANMAC(), MTU: model.MinMTU}
	for _, o := range in.Offers {
		if model.Covers(t.Ranges, o.Addr) {
			if t.Links = append(t.Links, o.Link.Name); o.Link.Kind != links.Holder {
				t.MTU = max(t.MTU, model.VXLANMTU(o.Link.MTU, o.Addr))
			}
		}
	}
	if len(t.Links) == 0 {
		return nil
	}
	t.ProbeAddrs = append(probeAddrs(self, model.VXLANProbeAddr), probeAddrs(self, model.NativeProbeAddr)...)

	var carried map[model.NodeID][]netip.Prefix
	if len(in.Neighbours) > 0 {
		carried = Carried(in.View)
	}
	for id, n := range in.Neighbours {
		peer := in.View.Nodes[id]
		neighbour := Neighbour{
			Addr: n.Addr, Link: n.Link, OnLink: n.OnLink, MAC: in.macOf(id),
			Blocks: carried[id], VXLANAddrs: probeAddrs(peer, model.VXLANProbeAddr),
		}
		if peer.Windows {
			if !in.isOverlayNeighbour(id) {
				continue
			}
			neighbour.Blocks = only4(peer.Prefixes())
			neighbour.VXLANAddrs = slices.DeleteFunc(neighbour.VXLANAddrs, netip.Addr.Is6)
			if peer.Presence.Overlay.Carrier == in.Self {
				t.Wards = append(t.Wards, neighbour.Blocks...)
			}
		} else if block, ok := model.FirstBlock(peer.Prefixes(), n.Addr); ok && n.OnLink {
			neighbour.NativeAddr = model.NativeProbeAddr(block)
		}
		t.Links, t.Neighbours = append(t.Links, n.Link), append(t.Neighbours, neighbour)
	}
	slices.SortFunc(t.Wards, netip.Prefix.Compare)
	slices.Sort(t.Links)
	t.Links = slices.Compact(t.Links)
	slices.SortFunc(t.Neighbours, func(a, b Neighbour) int { return cmp.Or(a.Addr.Compare(b.Addr), bytes.Compare(a.MAC[:], b.MAC[:])) })
	return t
}

// takeShortcut moves a route to the best unencrypted way that works. A native route
// needs a next hop of its own family, so a block of the other goes by VXLAN.
func (in Input) takeShortcut(r *Route, carrier model.NodeID) {
	switch n := in.Neighbours[carrier]; {
	case n.NativeMTU != 0 && n.Addr.Is4() == r.Prefix.Addr().Is4():
		r.Kind, r.Via, r.MTU = model.PathNative, n.Addr, n.NativeMTU
	case n.VXLANMTU != 0:
		if block, ok := model.FirstBlock(in.View.Nodes[carrier].Prefixes(), r.Prefix.Addr()); ok {
			r.Kind, r.Via, r.MTU = model.PathVXLAN, model.VXLANProbeAddr(block), n.VXLANMTU
		}
	}
}
