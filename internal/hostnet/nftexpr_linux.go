package hostnet

import (
	"encoding/binary"
	"net/netip"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// This file spells nft's phrases in the kernel's expressions. All use register 1.

func (f family) setName(base string) string { return base + f.suffix }

func equals(data ...byte) expr.Any { return &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: data} }

func metaIs(key expr.MetaKey, data ...byte) []expr.Any {
	return []expr.Any{&expr.Meta{Key: key, Register: 1}, equals(data...)}
}

// meta nfproto ipv4
func (f family) match() []expr.Any { return metaIs(expr.MetaKeyNFPROTO, f.proto) }

// ip saddr [!=] @set
func (f family) sourceIn(set string, in bool) []expr.Any { return f.lookUp(f.sourceAt, set, in) }

// ip daddr [!=] @set
func (f family) destinationIn(set string, in bool) []expr.Any { return f.lookUp(f.destAt, set, in) }

func (f family) lookUp(offset uint32, set string, in bool) []expr.Any {
	return []expr.Any{f.load(offset), &expr.Lookup{SourceRegister: 1, SetName: f.setName(set), Invert: !in}}
}

func (f family) load(offset uint32) expr.Any {
	return &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: f.addrLen}
}

// rt ip nexthop @set
func (f family) nextHopIn(set string) []expr.Any {
	return []expr.Any{&expr.Rt{Register: 1, Key: f.nextHop}, &expr.Lookup{SourceRegister: 1, SetName: f.setName(set)}}
}

// update @set { ip daddr }
func (f family) noteDestination(set string) []expr.Any {
	return []expr.Any{f.load(f.destAt), &expr.Dynset{SrcRegKey: 1, SetName: f.setName(set), Operation: unix.NFT_DYNSET_OP_UPDATE}}
}

// iifname @set, or oifname @set
func linkIn(key expr.MetaKey, set string) []expr.Any {
	return []expr.Any{&expr.Meta{Key: key, Register: 1}, &expr.Lookup{SourceRegister: 1, SetName: set}}
}

// udp dport port
func toUDPPort(port uint16) []expr.Any {
	return append(metaIs(expr.MetaKeyL4PROTO, unix.IPPROTO_UDP), transportIs(2, binary.BigEndian.AppendUint16(nil, port))...)
}

// tcp dport @set
func toTCPPortIn(set string) []expr.Any {
	port := &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: destPortAt, Len: 2}
	return append(metaIs(expr.MetaKeyL4PROTO, unix.IPPROTO_TCP), port, &expr.Lookup{SourceRegister: 1, SetName: set})
}

// dnat ip to ip daddr map @name
func (f family) redirectBy(name string) []expr.Any {
	return []expr.Any{
		f.load(f.destAt), &expr.Lookup{SourceRegister: 1, DestRegister: 1, IsDestRegSet: true, SetName: f.setName(name)},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(f.proto), RegAddrMin: 1},
	}
}

// @th,96,24 vni
func vniIs(vni uint32) []expr.Any {
	const vniAt = 12
	return transportIs(vniAt, binary.BigEndian.AppendUint32(nil, vni)[1:])
}

func transportIs(offset uint32, data []byte) []expr.Any {
	return []expr.Any{&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: uint32(len(data))}, equals(data...)}
}

// meta mark & bit != 0
func marked(bit uint32) []expr.Any {
	return hasBit(&expr.Meta{Key: expr.MetaKeyMARK, Register: 1}, binary.NativeEndian.AppendUint32(nil, bit))
}

// meta mark set mark & ~bit, as a VXLAN packet has the mark of the one in it
func unmark(bit uint32) []expr.Any {
	return []expr.Any{
		&expr.Meta{Key: expr.MetaKeyMARK, Register: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: binary.NativeEndian.AppendUint32(nil, ^bit), Xor: make([]byte, 4)},
		&expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: 1},
	}
}

// ct state new,invalid tcp flags ack
func isUntrackedTCP() []expr.Any {
	const ack = 0x10
	return append(hasTCPFlag(ack), hasBit(&expr.Ct{Key: expr.CtKeySTATE, Register: 1}, binary.NativeEndian.AppendUint32(nil, expr.CtStateBitNEW|expr.CtStateBitINVALID))...)
}

// ct status dnat
func redirected() []expr.Any {
	const dnat = 1 << 5
	return hasBit(&expr.Ct{Key: expr.CtKeySTATUS, Register: 1}, binary.NativeEndian.AppendUint32(nil, dnat))
}

func hasBit(load expr.Any, mask []byte) []expr.Any {
	zero := make([]byte, len(mask))
	return []expr.Any{
		load,
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(len(mask)), Mask: mask, Xor: zero},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: zero},
	}
}

// ip6 saddr fe80::/64
func sourceIsLinkLocal() []expr.Any {
	return []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: ipv6.sourceAt, Len: 8},
		equals(0xfe, 0x80, 0, 0, 0, 0, 0, 0),
	}
}

// iifname "name", where a last * matches any ending
func inputIs(link string) []expr.Any { return metaIs(expr.MetaKeyIIFNAME, linkName(link)...) }

// oifname "name"
func outputIs(link string) []expr.Any { return metaIs(expr.MetaKeyOIFNAME, linkName(link)...) }

func linkName(link string) []byte {
	if prefix, wild := strings.CutSuffix(link, "*"); wild {
		return []byte(prefix)
	}
	name := make([]byte, unix.IFNAMSIZ)
	copy(name, link)
	return name
}

// fib saddr . iif oif 0
func noRouteBack() []expr.Any {
	return []expr.Any{&expr.Fib{Register: 1, FlagSADDR: true, FlagIIF: true, ResultOIF: true}, equals(0, 0, 0, 0)}
}

// tcp flags syn
func isSYN() []expr.Any {
	const syn = 0x02
	return hasTCPFlag(syn)
}

func hasTCPFlag(flag byte) []expr.Any {
	const flagsAt = 13
	flags := &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: flagsAt, Len: 1}
	return append(metaIs(expr.MetaKeyL4PROTO, unix.IPPROTO_TCP), hasBit(flags, []byte{flag})...)
}

// tcp option maxseg size set rt mtu
func clampMSS() []expr.Any {
	const maxSegmentOption = 2
	return []expr.Any{
		&expr.Rt{Register: 1, Key: expr.RtTCPMSS},
		&expr.Byteorder{SourceRegister: 1, DestRegister: 1, Op: expr.ByteorderHton, Len: 2, Size: 2},
		&expr.Exthdr{SourceRegister: 1, Op: expr.ExthdrOpTcpopt, Type: maxSegmentOption, Offset: 2, Len: 2},
	}
}

// snat ip to addr fully-random
func (f family) translateTo(addr netip.Addr) []expr.Any {
	return []expr.Any{
		&expr.Immediate{Register: 1, Data: addr.AsSlice()},
		&expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(f.proto), RegAddrMin: 1, FullyRandom: true},
	}
}

// snat ip to ip saddr, which changes nothing, and keeps later chains from doing so
func (f family) keepSource() []expr.Any {
	return []expr.Any{f.load(f.sourceAt), &expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(f.proto), RegAddrMin: 1}}
}

func notrack() []expr.Any { return []expr.Any{&expr.Notrack{}} }

// goto chain, at whose end the packet is accepted
func goTo(chain string) []expr.Any {
	return []expr.Any{&expr.Verdict{Kind: expr.VerdictGoto, Chain: chain}}
}

// masquerade fully-random, so that pods race neither each other nor the tunnel for a port
func masquerade() []expr.Any { return []expr.Any{&expr.Masq{FullyRandom: true}} }

func accept() []expr.Any { return []expr.Any{&expr.Verdict{Kind: expr.VerdictAccept}} }

// counter, whose meaning countedChains gives
func count() []expr.Any { return []expr.Any{&expr.Counter{}} }

// counter drop
func drop() []expr.Any { return []expr.Any{&expr.Counter{}, &expr.Verdict{Kind: expr.VerdictDrop}} }
