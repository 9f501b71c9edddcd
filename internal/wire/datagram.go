// Package wire encodes what twill sends over the network.
//
// One UDP port carries WireGuard, STUN and four datagrams of twill's own, told
// apart by their first bytes. Numbers are big-endian.
//
//	sealed      0xE1 version sender[8] nonce[24] box[...]
//	to relay    0xE2 version leg[1] ticket[5] receiver[8] payload[...]
//	from relay  0xE3 version leg[1] ticket[5] sender[8]   payload[...]
//	fragment    0xE4 version index[1] count[1] length[2] zero[2] name[8] part[...]
//
// A box is NaCl's, between two probe keys, and holds a pb.Envelope. A relay
// frame's payload is a WireGuard message, a fragment of one, or a sealed datagram.
package wire

import (
	"encoding/binary"

	"github.com/twillnet/twill/internal/model"
)

// Version is that of both the datagrams and the control protocol. It is the least that a receiver
// must know, so no addition raises it, and a higher one may go only to a peer that has asked for it.
const Version = 1

// NewerWarning is what to log for a datagram of KindNewer.
const NewerWarning = "ignoring datagrams of a newer protocol version: if they are from a member, upgrade twill here"

// Kind is what a datagram is.
type Kind byte

// The kinds of datagram. The values of twill's own are their first byte.
const (
	KindUnknown Kind = iota
	KindWireGuard
	KindSTUN
	KindNewer // twill's own, but of a later version

	KindSealed    Kind = 0xE1
	KindToRelay   Kind = 0xE2
	KindFromRelay Kind = 0xE3
	KindFragment  Kind = 0xE4
)

// Classify tells what a datagram claims to be. It runs for every packet.
func Classify(b []byte) Kind {
	if len(b) < RelayHeaderLen {
		return KindUnknown
	}
	switch first := Kind(b[0]); {
	case b[0] >= 1 && b[0] <= 4 && b[1]|b[2]|b[3] == 0:
		return KindWireGuard
	case first >= KindSealed && first <= KindFragment && b[1] == Version:
		return first
	case first >= KindSealed && first <= KindFragment && b[1] > Version:
		return KindNewer
	case b[0]&0xC0 == 0 && binary.BigEndian.Uint32(b[4:]) == stunCookie:
		return KindSTUN
	}
	return KindUnknown
}

// RelayHeaderLen is what relaying adds to a packet.
const RelayHeaderLen = 16

// Ticket shows that a frame belongs to a node's binding at a relay, so that
// forging the node's address is not enough to use it. It has 40 bits.
type Ticket uint64

// TicketMask keeps the bits of a Ticket that fit in a frame.
const TicketMask Ticket = 1<<40 - 1

// RelayHeader starts a frame to or from a relay.
type RelayHeader struct {
	Kind Kind
	// Peer is the node at the other end, and Leg is that node's leg.
	Peer   model.NodeID
	Leg    model.Leg
	Ticket Ticket
}

// Put writes the header to the start of b.
func (h RelayHeader) Put(b []byte) {
	binary.BigEndian.PutUint64(b, uint64(h.Kind)<<56|Version<<48|uint64(h.Leg)<<40|uint64(h.Ticket&TicketMask))
	binary.BigEndian.PutUint64(b[8:], uint64(h.Peer))
}

// ParseRelayHeader reads the header of a frame that Classify has accepted.
func ParseRelayHeader(b []byte) RelayHeader {
	return RelayHeader{
		Kind:   Kind(b[0]),
		Leg:    model.Leg(b[2] & 1),
		Ticket: Ticket(binary.BigEndian.Uint64(b)) & TicketMask,
		Peer:   model.NodeID(binary.BigEndian.Uint64(b[8:])),
	}
}
