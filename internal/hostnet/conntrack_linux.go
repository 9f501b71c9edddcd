package hostnet

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"

	mdnetlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// This file speaks to conntrack where the library cannot: of one entry by its tuple, and of translations.

const ctnetlink = unix.NFNL_SUBSYS_CTNETLINK << 8

// TranslatedFlow returns the two ends of a UDP flow as its receiver sees them. They are zero if it is not tracked.
func TranslatedFlow(from, to netip.AddrPort) (source, destination netip.Addr) {
	family, sourceKind, destinationKind := byte(unix.AF_INET), uint16(nl.CTA_IP_V4_SRC), uint16(nl.CTA_IP_V4_DST)
	if from.Addr().Is6() {
		family, sourceKind, destinationKind = unix.AF_INET6, nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	}
	tuple := encodeTuple(netlink.IPTuple{Protocol: unix.IPPROTO_UDP, SrcIP: from.Addr().AsSlice(), SrcPort: from.Port(), DstIP: to.Addr().AsSlice(), DstPort: to.Port()})
	header := []byte{family, unix.NFNETLINK_V0, 0, 0}

	// The answer claims to be one of several, and nothing ends them, so it is read by the library that does not wait.
	request := nl.NewNetlinkRequest(ctnetlink|nl.IPCTNL_MSG_CT_GET, unix.NLM_F_ACK)
	request.AddRawData(appendAttribute(header, nl.CTA_TUPLE_ORIG|unix.NLA_F_NESTED, tuple))
	answers, err := request.Execute(unix.NETLINK_NETFILTER, 0)
	if err != nil || len(answers) == 0 || len(answers[0]) < len(header) {
		return source, destination
	}
	reply := attribute(answers[0][len(header):], nl.CTA_TUPLE_REPLY, nl.CTA_TUPLE_IP)
	source, _ = netip.AddrFromSlice(attribute(reply, destinationKind))
	destination, _ = netip.AddrFromSlice(attribute(reply, sourceKind))
	return source, destination
}

// recordAnew replaces the entries of TCP connections by ones with the same translation, which are tied to no link.
func recordAnew(flows []*netlink.ConntrackFlow) error {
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
