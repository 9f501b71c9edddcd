package hostnet

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	mdnetlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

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
		flows, err := dump(func() ([]*netlink.ConntrackFlow, error) {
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
		p.read("the connections that kube-proxy has masqueraded", holdingStrays(func() error { return untie(tied) }))
	}
}

// makeUnicast takes from the block's first address its second role, as the bridge's subnet-router
// anycast. The kernel sends no ICMP to one, so the connections would not learn of a smaller MTU.
func makeUnicast(addr netip.Addr) error {
	anycast := &netlink.Route{Table: unix.RT_TABLE_LOCAL, Type: unix.RTN_ANYCAST, Dst: ipNet(hostPrefix(addr))}
	routes, err := dump(func() ([]netlink.Route, error) {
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

func untie(flows []*netlink.ConntrackFlow) error {
	const ctnetlink = unix.NFNL_SUBSYS_CTNETLINK << 8
	var kernel socket
	defer kernel.close()
	var errs []error
	for _, flow := range flows {
		header := []byte{flow.FamilyType, unix.NFNETLINK_V0, 0, 0}
		key := slices.Concat(header, nested(nl.CTA_TUPLE_ORIG, encodeTuple(flow.Forward)))
		deleted, err := kernel.ask(unix.NETLINK_NETFILTER, ctnetlink|nl.IPCTNL_MSG_CT_DELETE, mdnetlink.Acknowledge, key)
		if len(deleted) > 0 { // or else it has ended meanwhile
			_, err = kernel.ask(unix.NETLINK_NETFILTER, ctnetlink|nl.IPCTNL_MSG_CT_NEW, mdnetlink.Acknowledge|mdnetlink.Create|mdnetlink.Excl, append(key, encodeFlow(flow)...))
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// encodeFlow gives the rest of an entry as it would be untranslated, and then both translations.
func encodeFlow(flow *netlink.ConntrackFlow) []byte {
	const (
		sourceNAT, destinationNAT = 6, 13
		// Seen in both directions, assured, and confirmed.
		status = 1<<1 | 1<<2 | 1<<3
		// The windows are not known, so any sequence number passes.
		liberal = 0x08
	)
	out, back := flow.Forward, flow.Reverse
	state := uint8(nl.TCP_CONNTRACK_ESTABLISHED)
	if tcp, known := flow.ProtoInfo.(*netlink.ProtoInfoTCP); known {
		state = tcp.State
	}
	plain := netlink.IPTuple{Protocol: out.Protocol, SrcIP: out.DstIP, SrcPort: out.DstPort, DstIP: out.SrcIP, DstPort: out.SrcPort}
	return slices.Concat(
		nested(nl.CTA_TUPLE_REPLY, encodeTuple(plain)),
		bigEndian32(nl.CTA_STATUS, status), bigEndian32(nl.CTA_TIMEOUT, flow.TimeOut), bigEndian32(nl.CTA_MARK, flow.Mark),
		nested(nl.CTA_PROTOINFO, nested(nl.CTA_PROTOINFO_TCP,
			appendAttribute(nil, nl.CTA_PROTOINFO_TCP_STATE, []byte{state}),
			appendAttribute(nil, nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, []byte{liberal, liberal}),
			appendAttribute(nil, nl.CTA_PROTOINFO_TCP_FLAGS_REPLY, []byte{liberal, liberal}))),
		nested(sourceNAT, encodeTranslation(back.DstIP, back.DstPort)),
		nested(destinationNAT, encodeTranslation(back.SrcIP, back.SrcPort)),
	)
}

func encodeTuple(t netlink.IPTuple) []byte {
	source, destination, from, to := uint16(nl.CTA_IP_V6_SRC), uint16(nl.CTA_IP_V6_DST), t.SrcIP, t.DstIP
	if from.To4() != nil {
		source, destination, from, to = nl.CTA_IP_V4_SRC, nl.CTA_IP_V4_DST, from.To4(), to.To4()
	}
	return slices.Concat(
		nested(nl.CTA_TUPLE_IP, appendAttribute(nil, source, from), appendAttribute(nil, destination, to)),
		nested(nl.CTA_TUPLE_PROTO, appendAttribute(nil, nl.CTA_PROTO_NUM, []byte{t.Protocol}), bigEndian16(nl.CTA_PROTO_SRC_PORT, t.SrcPort), bigEndian16(nl.CTA_PROTO_DST_PORT, t.DstPort)),
	)
}

func encodeTranslation(ip []byte, port uint16) []byte {
	const lowest4, ports, lowest6, lowestPort = 1, 3, 4, 1
	addr, _ := netipx.FromStdIP(ip)
	kind := uint16(lowest6)
	if addr.Is4() {
		kind = lowest4
	}
	return append(appendAttribute(nil, kind, addr.AsSlice()), nested(ports, bigEndian16(lowestPort, port))...)
}

func nested(kind uint16, parts ...[]byte) []byte {
	return appendAttribute(nil, kind|unix.NLA_F_NESTED, slices.Concat(parts...))
}

func bigEndian16(kind, value uint16) []byte {
	return appendAttribute(nil, kind, binary.BigEndian.AppendUint16(nil, value))
}

func bigEndian32(kind uint16, value uint32) []byte {
	return appendAttribute(nil, kind, binary.BigEndian.AppendUint32(nil, value))
}
