package hostnet

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// aliasLabel tells an IPv4 alias that a crash has left from one that is the operator's.
const aliasLabel = "lo:twill"

// AddAlias makes an address the host's own, on lo, unless it is there already. It refuses one that
// the host can reach as a neighbour or by a route of its own, as it would hide whoever has that.
func AddAlias(addr netip.Addr) (remove func(), err error) {
	leave := func() {}
	if addr.IsLoopback() {
		return leave, nil
	}
	lo, err := netlink.LinkByName("lo")
	if err != nil {
		return nil, fmt.Errorf("find the link lo: %w", err)
	}
	// With the host's scope it is never picked as a source, or taken for the node's address.
	alias := &netlink.Addr{IPNet: netipx.AddrIPNet(addr), Scope: unix.RT_SCOPE_HOST}
	if addr.Is4() {
		alias.Label = aliasLabel
	} else {
		alias.Flags, alias.ValidLft = unix.IFA_F_NODAD, deprecatedForever // to the same end
	}
	remove = func() { _ = netlink.AddrDel(lo, alias) }

	have, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return nil, fmt.Errorf("list the host's addresses: %w", err)
	}
	for _, a := range have {
		switch prefix, _ := netipx.FromStdIPNet(a.IPNet); {
		case prefix.Addr() == addr && a.Label == aliasLabel:
			return remove, nil
		case prefix.Addr() == addr && a.LinkIndex == lo.Attrs().Index:
			return leave, nil
		case prefix.Contains(addr):
			return nil, errAliasInUse(addr, "network", prefix.Masked())
		}
	}
	if err := checkUnrouted(addr); err != nil {
		return nil, err
	}
	if err := CheckPrivilege(); err != nil {
		return nil, err
	}
	if err := addAddress(lo, alias); err != nil {
		return nil, fmt.Errorf("add %v to lo: %w", addr, err)
	}
	return remove, nil
}

func checkUnrouted(addr netip.Addr) error {
	routes, err := netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Table: unix.RT_TABLE_UNSPEC}, netlink.RT_FILTER_TABLE)
	if err != nil {
		return fmt.Errorf("list the host's routes: %w", err)
	}
	for _, route := range routes {
		if route.Dst == nil {
			continue
		}
		// VPNs write a default route as two halves.
		if prefix, _ := netipx.FromStdIPNet(route.Dst); prefix.Bits() > 1 && prefix.Contains(addr) {
			return errAliasInUse(addr, "route to", prefix)
		}
	}
	return nil
}

func errAliasInUse(addr netip.Addr, what string, prefix netip.Prefix) error {
	return fmt.Errorf("%v is in this node's %s %v: have the API server advertise an address that none of its nodes' networks has", addr, what, prefix)
}
