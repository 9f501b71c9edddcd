package wire

import (
	"encoding"
	"errors"
	"fmt"
	"net/netip"

	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/wire/pb"
)

var (
	origins = map[pb.Origin]model.Origin{
		pb.Origin_ORIGIN_LOCAL:      model.OriginLocal,
		pb.Origin_ORIGIN_ADVERTISED: model.OriginAdvertised,
		pb.Origin_ORIGIN_MAPPED:     model.OriginMapped,
	}
	natKinds = map[pb.NAT]model.NATKind{
		pb.NAT_NAT_NONE: model.NATNone,
		pb.NAT_NAT_EASY: model.NATEasy,
		pb.NAT_NAT_HARD: model.NATHard,
	}
)

// keyOf returns the key of a value in a table, or the zero key.
func keyOf[K, V comparable](table map[K]V, value V) (key K) {
	for k, v := range table {
		if v == value {
			return k
		}
	}
	return key
}

func encodeNAT(kind model.NATKind) pb.NAT { return keyOf(natKinds, kind) }

// EncodeAddr returns the wire form of a netip address, port or prefix.
func EncodeAddr(addr encoding.BinaryMarshaler) []byte {
	b, _ := addr.MarshalBinary() // netip's types never fail
	return b
}

func mapSlice[From, To any](in []From, convert func(From) To) (out []To) {
	for _, v := range in {
		out = append(out, convert(v))
	}
	return out
}

func decodeSlice[From, To any](in []From, decode func(From) (To, error)) (out []To, err error) {
	for _, v := range in {
		decoded, err := decode(v)
		if err != nil {
			return nil, err
		}
		out = append(out, decoded)
	}
	return out, nil
}

// plain reports whether addr has one spelling, so that it can be compared.
func plain(addr netip.Addr) bool { return addr.IsValid() && addr.Zone() == "" && !addr.Is4In6() }

func decodeAddr(b []byte) (addr netip.Addr, err error) {
	if addr.UnmarshalBinary(b) != nil || !plain(addr) {
		return netip.Addr{}, errors.New("malformed address")
	}
	return addr, nil
}

func decodeAddrPort(b []byte) (addr netip.AddrPort, err error) {
	if addr.UnmarshalBinary(b) != nil || !plain(addr.Addr()) {
		return netip.AddrPort{}, errors.New("malformed address")
	}
	return addr, nil
}

// DecodePrefix is the reverse of EncodeAddr for a prefix.
func DecodePrefix(b []byte) (prefix netip.Prefix, err error) {
	if prefix.UnmarshalBinary(b) != nil || !prefix.IsValid() || !plain(prefix.Addr()) {
		return netip.Prefix{}, errors.New("malformed prefix")
	}
	return prefix.Masked(), nil
}

func encodeCandidates(candidates []model.Candidate) []*pb.Candidate {
	return mapSlice(candidates, func(c model.Candidate) *pb.Candidate {
		return &pb.Candidate{Addr: EncodeAddr(c.Addr), Origin: keyOf(origins, c.Origin)}
	})
}

func decodeCandidates(in []*pb.Candidate) ([]model.Candidate, error) {
	if len(in) > model.MaxCandidates {
		return nil, fmt.Errorf("more than %d candidates", model.MaxCandidates)
	}
	return decodeSlice(in, func(c *pb.Candidate) (model.Candidate, error) {
		origin, known := origins[c.GetOrigin()]
		if !known {
			origin = model.OriginObserved // the origin that is probed with the most care
		}
		addr, err := decodeAddrPort(c.GetAddr())
		return model.Candidate{Addr: addr, Origin: origin}, err
	})
}

// EncodePresence returns the wire form of p.
func EncodePresence(p model.Presence) *pb.Presence {
	out := &pb.Presence{Candidates: encodeCandidates(p.Candidates), Nat: encodeNAT(p.NAT)}
	if p.Seen.IsValid() {
		out.Seen = EncodeAddr(p.Seen)
	}
	if o := p.Overlay; o.Serial != 0 {
		out.Overlay = &pb.Overlay{Serial: o.Serial, Address: EncodeAddr(o.Address), Mac: o.MAC[:], Carrier: uint64(o.Carrier), CarrierAddress: EncodeAddr(o.CarrierAddress)}
	}
	return out
}

// DecodePresence is the reverse of EncodePresence.
func DecodePresence(in *pb.Presence) (model.Presence, error) {
	candidates, err := decodeCandidates(in.GetCandidates())
	p := model.Presence{Candidates: candidates, NAT: natKinds[in.GetNat()]}
	if err == nil && len(in.GetSeen()) > 0 {
		p.Seen, err = decodeAddrPort(in.GetSeen())
	}
	if err == nil && in.GetOverlay().GetSerial() != 0 {
		p.Overlay, err = decodeOverlay(in.GetOverlay())
	}
	return p, err
}

// decodeMAC gives zero for a group's address, which the kernel would take for the way to every other.
func decodeMAC(b []byte) model.MAC {
	const group = 0x01
	if len(b) != len(model.MAC{}) || b[0]&group != 0 {
		return model.MAC{}
	}
	return model.MAC(b)
}

func decodeOverlay(in *pb.Overlay) (model.Overlay, error) {
	o := model.Overlay{Serial: in.GetSerial(), MAC: decodeMAC(in.GetMac()), Carrier: model.NodeID(in.GetCarrier())}
	if o.Address.UnmarshalBinary(in.GetAddress()) != nil || o.CarrierAddress.UnmarshalBinary(in.GetCarrierAddress()) != nil ||
		o.Address.Is6() || o.CarrierAddress.Is6() || o.Address.IsValid() && o.MAC == (model.MAC{}) {
		return model.Overlay{}, errors.New("malformed overlay")
	}
	return o, nil
}

// EncodeNode returns the wire form of n.
func EncodeNode(n model.Node) *pb.Node {
	encode := func(a netip.Addr) []byte { return EncodeAddr(a) }
	return &pb.Node{
		Id: uint64(n.ID), Name: string(n.Name), TunnelKey: n.TunnelKey[:], ProbeKey: n.ProbeKey[:],
		Addresses: mapSlice(n.Addresses, encode), Internal: mapSlice(n.Internal, encode),
		Blocks: mapSlice(n.Blocks, func(b model.Block) *pb.Block {
			return &pb.Block{Prefix: EncodeAddr(b.Prefix), Carrier: uint64(b.Carrier), Rank: int32(b.Rank), Kept: string(b.Kept)}
		}),
		Revision: uint64(n.Revision), Relay: n.Relay, Windows: n.Windows, Stage: string(n.Stage), Presence: EncodePresence(n.Presence),
	}
}

func decodeNode(in *pb.Node) (model.Node, error) {
	n := model.Node{ID: model.NodeID(in.GetId()), Relay: in.GetRelay(), Windows: in.GetWindows(), Stage: model.ParseStage(in.GetStage()), Revision: model.Revision(in.GetRevision())}
	if n.ID == 0 {
		return n, errors.New("a node has no ID")
	}
	var errs [7]error
	n.Name, errs[0] = model.ParseNodeName(in.GetName())
	n.TunnelKey, errs[1] = model.KeyFromBytes(in.GetTunnelKey())
	n.ProbeKey, errs[2] = model.KeyFromBytes(in.GetProbeKey())
	n.Addresses, errs[3] = decodeSlice(in.GetAddresses(), decodeAddr)
	n.Blocks, errs[4] = decodeSlice(in.GetBlocks(), func(b *pb.Block) (model.Block, error) {
		prefix, err := DecodePrefix(b.GetPrefix())
		return model.Block{Prefix: prefix, Carrier: model.NodeID(b.GetCarrier()), Rank: int(b.GetRank()), Kept: model.Kept(b.GetKept())}, err
	})
	n.Presence, errs[5] = DecodePresence(in.GetPresence())
	n.Internal, errs[6] = decodeSlice(in.GetInternal(), decodeAddr)
	return n, errors.Join(errs[:]...)
}

// EncodeRanges returns the wire form of r.
func EncodeRanges(r model.Ranges) *pb.Ranges {
	encode := func(p netip.Prefix) []byte { return EncodeAddr(p) }
	return &pb.Ranges{
		Pods: mapSlice(r.Pods, encode), Services: mapSlice(r.Services, encode),
		Trusted: mapSlice(r.Trust.Ranges, encode), VxlanPort: uint32(r.Trust.VXLANPort), Vni: r.Trust.VNI,
		CarriedPorts: mapSlice(r.CarriedPorts, func(port uint16) uint32 { return uint32(port) }), Api: encodeAPI(r.API), Policies: r.Policies,
	}
}

func decodeRanges(in *pb.Ranges) (*model.Ranges, error) {
	r := &model.Ranges{Policies: in.GetPolicies(), Trust: model.Trust{VXLANPort: uint16(in.GetVxlanPort()), VNI: in.GetVni()}}
	r.CarriedPorts = mapSlice(in.GetCarriedPorts(), func(port uint32) uint16 { return uint16(port) })
	var errs [4]error
	r.API, errs[3] = decodeAPI(in.GetApi())
	r.Pods, errs[0] = decodeSlice(in.GetPods(), DecodePrefix)
	r.Services, errs[1] = decodeSlice(in.GetServices(), DecodePrefix)
	r.Trust.Ranges, errs[2] = decodeSlice(in.GetTrusted(), DecodePrefix)
	return r, errors.Join(errs[:]...)
}

// AppendUpdate adds one message to the update that it is a part of.
func AppendUpdate(u *model.Update, in *pb.Update) error {
	u.Snapshot = u.Snapshot || in.GetSnapshot()
	if in.GetRanges() != nil {
		ranges, err := decodeRanges(in.GetRanges())
		if err != nil {
			return err
		}
		u.Ranges = ranges
	}
	nodes, err := decodeSlice(in.GetNodes(), decodeNode)
	if err != nil {
		return err
	}
	u.Nodes = append(u.Nodes, nodes...)
	for _, id := range in.GetRemoved() {
		u.Removed = append(u.Removed, model.NodeID(id))
	}
	if len(u.Nodes)+len(u.Removed) > model.MaxNodes {
		return fmt.Errorf("an update names more than %d nodes", model.MaxNodes)
	}
	return nil
}
