package hostnet

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	mdnetlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/twillnet/twill/internal/hostnet/podlink"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/plan"
)

// The kernel ends a masqueraded connection when its route moves to another link. That would
// cut all that came through a NodePort before twill did. So just before, each is recorded anew
// with the same translation, but as one that is tied to no link.

// untieFlows does so for the connections whose routes are about to leave flannel.
func untieFlows(p *pass, before []plan.Route, want plan.Host) {
	if want.Stage == "" {
		return
	}
	var moving []netip.Prefix
	for _, r := range want.Routes {
		if _, stays := slices.BinarySearchFunc(before, r.Prefix, func(r plan.Route, p netip.Prefix) int { return r.Prefix.Compare(p) }); !stays {
			moving = append(moving, r.Prefix)
		}
	}
	if len(moving) == 0 {
		return
	}
	var tied []*netlink.ConntrackFlow
	for _, block := range model.FirstBlocks(want.Blocks) {
		flows, err := podlink.WholeDump(func() ([]*netlink.ConntrackFlow, error) {
			return netlink.ConntrackTableList(netlink.ConntrackTable, netlink.InetFamily(familyOf(block.Addr()).af))
		})
		p.read("the tracked connections", err)
		// flannel's link has the block's first address.
		flows = slices.DeleteFunc(flows, func(flow *netlink.ConntrackFlow) bool { return !isTied(flow, block.Addr(), moving) })
		if tied = append(tied, flows...); len(flows) > 0 && block.Addr().Is6() {
			p.read("the bridge's anycast route", makeUnicast(block.Addr()))
		}
	}
	if len(tied) > 0 {
		p.read("the connections that kube-proxy has masqueraded", holdingStrays(func() error { return recordAnew(tied) }))
	}
}

// makeUnicast takes from the block's first address its second role, as the bridge's subnet-router
// anycast. The kernel sends no ICMP to one, so the connections would not learn of a smaller MTU.
func makeUnicast(addr netip.Addr) error {
	anycast := &netlink.Route{Table: unix.RT_TABLE_LOCAL, Type: unix.RTN_ANYCAST, Dst: ipNet(hostPrefix(addr))}
	routes, err := podlink.WholeDump(func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(netlink.FAMILY_V6, anycast, netlink.RT_FILTER_TABLE|netlink.RT_FILTER_TYPE|netlink.RT_FILTER_DST)
	})
	for _, route := range routes {
		err = errors.Join(err, netlink.RouteDel(&route))
	}
	return err
}

func isTied(flow *netlink.ConntrackFlow, linkAddr netip.Addr, moving []netip.Prefix) bool {
	client, _ := netipx.FromStdIP(flow.Forward.SrcIP)
	pod, _ := netipx.FromStdIP(flow.Reverse.SrcIP)
	seenAs, _ := netipx.FromStdIP(flow.Reverse.DstIP)
	// Only TCP would notice: a datagram makes a new entry.
	return flow.Forward.Protocol == unix.IPPROTO_TCP && flow.Zone == 0 && seenAs == linkAddr && client != linkAddr && model.Covers(moving, pod)
}

// holdingStrays drops, while change runs, the TCP that belongs to no tracked connection. In the
// instant that its entry is gone, a packet would otherwise be answered with a reset.
func holdingStrays(change func() error) error {
	var raw *mdnetlink.Conn
	conn, err := newWriter(func(c *mdnetlink.Conn) error { raw = c; return nil })
	if err != nil {
		return err
	}
	defer func() { _ = conn.CloseLasting() }()
	hold := &nftables.Table{Name: model.FirewallTable + "_hold", Family: nftables.TableFamilyINet}
	if err := addOwnedTable(raw, hold); err != nil {
		return err
	}
	stray := newRule("", isUntrackedTCP(), drop())
	addChains(conn, hold, []chain{
		filter("arriving", nftables.ChainHookPrerouting, *nftables.ChainPriorityMangle, stray),
		filter("own", nftables.ChainHookOutput, *nftables.ChainPriorityMangle, stray),
	})
	if err = conn.Flush(); err == nil {
		err = change()
	}
	conn.DelTable(hold)
	return errors.Join(err, conn.Flush())
}
