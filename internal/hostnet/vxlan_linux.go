package hostnet

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/twillnet/twill/internal/hostnet/podlink"
	"github.com/twillnet/twill/internal/plan"
)

// wantsVXLAN reports whether there should be a link for neighbours of a family.
// The kernel gives a VXLAN link a socket of only one.
func wantsVXLAN(t *plan.Trusted, f family) bool {
	return t != nil && (f == ipv4 || slices.ContainsFunc(t.Ranges, func(r netip.Prefix) bool { return f.holds(r.Addr()) }))
}

func (h *Host) vxlanSpecs() (specs []linkSpec) {
	t := h.want.Trusted
	// Even a loose rp_filter is strict on a link that has no IPv4 address.
	addrs := slices.DeleteFunc(slices.Clone(h.want.Addresses), netip.Addr.Is6)
	for _, f := range families {
		if wantsVXLAN(t, f) {
			specs = append(specs, linkSpec{name: f.vxlanLink, mtu: t.MTU, mac: t.MAC[:], addrs: addrs})
		}
	}
	return specs
}

// makeVXLANLinks leaves new links down, as the firewall does not guard them yet.
func (h *Host) makeVXLANLinks(p *pass) {
	t := h.want.Trusted
	for _, f := range families {
		if !wantsVXLAN(t, f) {
			continue
		}
		// With outer checksums, a receiver can coalesce packets on any network card.
		want := &netlink.Vxlan{LinkAttrs: netlink.NewLinkAttrs(), VxlanId: int(t.VNI), Port: int(t.VXLANPort), UDPCSum: true}
		// udev replaces a MAC that the kernel chose.
		want.Name, want.MTU, want.HardwareAddr = f.vxlanLink, t.MTU, t.MAC[:]
		if f == ipv6 {
			want.SrcAddr = net.IPv6unspecified
		}
		if have := h.links.own[want.Name]; have != nil {
			if sameVXLAN(have, want) {
				continue
			}
			h.links.remove(p, have)
		}
		err := netlink.LinkAdd(want)
		switch {
		case errors.Is(err, unix.EEXIST):
			err = fmt.Errorf("another link has VNI %d on port %d: delete it, or give the cluster another VNI", t.VNI, t.VXLANPort)
		case errors.Is(err, unix.EOPNOTSUPP):
			err = errors.New("this kernel has no VXLAN: run 'modprobe vxlan'")
		}
		if p.did(RepairLink, "the link "+want.Name, err) {
			h.links.add(want)
		}
	}
}

func sameVXLAN(link netlink.Link, want *netlink.Vxlan) bool {
	unset := func(ip net.IP) bool { return ip == nil || ip.IsUnspecified() }
	have, ok := link.(*netlink.Vxlan)
	return ok && have.VxlanId == want.VxlanId && have.Port == want.Port && have.VtepDevIndex == 0 &&
		unset(have.SrcAddr) && unset(have.Group) && have.TTL == 0 && !have.Learning && !have.Proxy && !have.FlowBased
}

func (h *Host) removeUnwantedLinks(p *pass) {
	for _, f := range families {
		if link := h.links.own[f.vxlanLink]; link != nil && !wantsVXLAN(h.want.Trusted, f) {
			h.links.remove(p, link)
		}
	}
}

// entry is a neighbour entry, which gives an address's MAC, or one in the
// forwarding database, which gives a MAC's outer address.
type entry struct {
	link int
	fdb  bool
	addr netip.Addr
	mac  string
}

// slot is the same for entries that replace each other.
func (e entry) slot() entry {
	if e.fdb {
		e.addr = netip.Addr{}
	} else {
		e.mac = ""
	}
	return e
}

func (e entry) toNetlink() *netlink.Neigh {
	n := &netlink.Neigh{LinkIndex: e.link, IP: e.addr.AsSlice(), HardwareAddr: []byte(e.mac), State: netlink.NUD_PERMANENT}
	if e.fdb {
		n.Family, n.Flags = unix.AF_BRIDGE, netlink.NTF_SELF
	}
	return n
}

// addNeighbours sets the entries that the VXLAN links lack, and returns those that are left over.
func (h *Host) addNeighbours(p *pass) (stale []entry) {
	for _, f := range families {
		index, up := h.links.up[f.vxlanLink]
		if !up || !wantsVXLAN(h.want.Trusted, f) {
			continue
		}
		have, err := readEntries(index)
		if !p.read("the neighbours on "+f.vxlanLink, err) {
			continue
		}
		wanted := map[entry]entry{} // by slot
		for _, n := range h.neighbours() {
			if !f.holds(n.Addr) {
				continue
			}
			e := entry{link: index, fdb: true, addr: n.Addr, mac: string(n.MAC[:])}
			wanted[e.slot()] = e
			for _, addr := range n.VXLANAddrs {
				if e.fdb, e.addr = false, addr; h.has(familyOf(addr)) {
					wanted[e.slot()] = e
				}
			}
		}
		for _, e := range wanted {
			if !have[e] {
				p.did(RepairNeighbour, fmt.Sprintf("the entry for %s on %s", e.addr, f.vxlanLink), netlink.NeighSet(e.toNetlink()))
			}
		}
		maps.DeleteFunc(have, func(e entry, _ bool) bool { return wanted[e.slot()] != entry{} })
		stale = slices.AppendSeq(stale, maps.Keys(have))
	}
	return stale
}

// readEntries says of each of a link's entries whether it is permanent.
func readEntries(link int) (map[entry]bool, error) {
	entries := map[entry]bool{}
	for _, family := range []int{unix.AF_UNSPEC, unix.AF_BRIDGE} {
		list, err := podlink.WholeDump(func() ([]netlink.Neigh, error) { return netlink.NeighList(link, family) })
		if err != nil {
			return nil, err
		}
		for _, n := range list {
			addr, _ := netipx.FromStdIP(n.IP)
			fdb, permanent := n.Family == unix.AF_BRIDGE, n.State&netlink.NUD_PERMANENT != 0
			// The kernel makes passing neighbour entries of its own, as for multicast.
			if fdb || permanent {
				entries[entry{link: link, fdb: fdb, addr: addr, mac: string(n.HardwareAddr)}] = permanent
			}
		}
	}
	return entries, nil
}

func removeNeighbours(p *pass, stale []entry) {
	for _, e := range stale {
		n := e.toNetlink()
		if e.fdb {
			n.IP = net.IPv4zero // all of the MAC's destinations, whatever their port and VNI
		}
		if err := netlink.NeighDel(n); !errors.Is(err, unix.ENOENT) {
			p.did(RepairNeighbour, fmt.Sprintf("the removal of the entry for %s", e.addr), err)
		}
	}
}
