// Package model is twill's shared vocabulary: nodes, views and paths.
package model

import (
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
)

// NodeID names a node or a server in packets. It is derived from the node's
// identity key, so it never depends on an address. Zero means nobody.
type NodeID uint64

// IDOf returns the ID of the holder of an identity key.
func IDOf(identity ed25519.PublicKey) NodeID {
	sum := sha256.Sum256(identity)
	return NodeID(binary.BigEndian.Uint64(sum[:]))
}

func (id NodeID) String() string { return fmt.Sprintf("%016x", uint64(id)) }

// MarshalText writes hex, since JSON readers round 64-bit numbers.
func (id NodeID) MarshalText() ([]byte, error) { return []byte(id.String()), nil }

// UnmarshalText reads what MarshalText wrote.
func (id *NodeID) UnmarshalText(text []byte) error {
	n, err := strconv.ParseUint(string(text), 16, 64)
	*id = NodeID(n)
	return err
}

// Key is an X25519 public key.
type Key [32]byte

// MarshalText writes base64, as WireGuard's tools do.
func (k Key) MarshalText() ([]byte, error) { return base64.StdEncoding.AppendEncode(nil, k[:]), nil }

// UnmarshalText reads what MarshalText wrote.
func (k *Key) UnmarshalText(text []byte) error {
	raw, err := base64.StdEncoding.AppendDecode(nil, text)
	if err != nil {
		return err
	}
	*k, err = KeyFromBytes(raw)
	return err
}

// KeyFromBytes checks the length of a key from the network or a file.
func KeyFromBytes(raw []byte) (Key, error) {
	if len(raw) != len(Key{}) {
		return Key{}, fmt.Errorf("a key has %d bytes, not %d", len(Key{}), len(raw))
	}
	return Key(raw), nil
}

// NodeName is a name that Kubernetes would accept for a Node.
type NodeName string

var nodeNamePattern = regexp.MustCompile(`^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$`)

// ParseNodeName lowers the case of a host name, as the kubelet does, and checks it.
func ParseNodeName(s string) (NodeName, error) {
	name := strings.ToLower(strings.TrimSpace(s))
	if len(name) > 253 || !nodeNamePattern.MatchString(name) {
		return "", fmt.Errorf("%.80q is not a valid node name: use up to 253 letters, digits, '-' and '.', starting and ending with a letter or digit", s)
	}
	return NodeName(name), nil
}

// Node is a member of the cluster, as its peers see it.
type Node struct {
	ID        NodeID   `json:"id"`
	Name      NodeName `json:"name"`
	TunnelKey Key      `json:"tunnelKey"`
	ProbeKey  Key      `json:"probeKey"`
	// Addresses are the mesh addresses, one per family.
	Addresses []netip.Addr `json:"addresses"`
	Blocks    []Block      `json:"blocks"`
	Revision  Revision     `json:"revision,omitempty,string"`
	// Internal are its private addresses in Kubernetes, to which the CarriedPorts go over the mesh.
	Internal []netip.Addr `json:"internal,omitempty"`
	// Relay says that the node forwards ciphertext for other pairs.
	Relay bool `json:"relay,omitempty"`
	// Windows says that it runs no tunnel, and has an Overlay instead.
	Windows  bool     `json:"windows,omitempty"`
	Stage    Stage    `json:"stage,omitempty"`
	Presence Presence `json:"presence,omitzero"`
}

// Prefixes lists the blocks that the node owns.
func (n Node) Prefixes() []netip.Prefix {
	prefixes := make([]netip.Prefix, len(n.Blocks))
	for i, b := range n.Blocks {
		prefixes[i] = b.Prefix
	}
	return prefixes
}

// Block is a prefix that a node owns. Routes and source checks follow the
// carrier, which is the owner unless the owner cannot run a tunnel itself.
type Block struct {
	Prefix  netip.Prefix `json:"prefix"`
	Carrier NodeID       `json:"carrier"`
	// Rank orders the owner's blocks for new pods, the lowest first. It may be Closed.
	Rank int `json:"rank,omitempty"`
	// Kept says why a closed block stays even when it is empty.
	Kept Kept `json:"kept,omitempty"`
}

// Closed is the Rank of a block that takes no new pods.
const Closed = -1

// Kept is a reason for a node to keep a block.
type Kept string

// The reasons.
const (
	KeptForMesh     Kept = "meshAddress"
	KeptForPodCIDRs Kept = "podCIDRs"
	KeptForNodeIP   Kept = "nodeIP"
	KeptAsLast      Kept = "lastBlock"
)

// Explain says why a closed block has not been returned.
func (k Kept) Explain() string {
	switch k {
	case KeptForMesh:
		return "it has the node's mesh address, and stays until its range is deleted"
	case KeptForPodCIDRs:
		return "it is in the Node's spec.podCIDRs, and stays until the Node goes"
	case KeptForNodeIP:
		return "it has the kubelet's node IP, and stays until the Node goes"
	case KeptAsLast:
		return "it is the node's last, and stays until another range matches"
	}
	return "it goes back once the node has said that its last pod has ended"
}

// Revision names one state of a node's blocks. Its upper half is chosen at each
// join, and its lower half counts the changes since.
type Revision uint64

// Before reports whether r is known to be older than other.
func (r Revision) Before(other Revision) bool { return r>>32 == other>>32 && r < other }

// MaxBlocks bounds the blocks of one node, which says by itself how full it is.
const MaxBlocks = 64

// Usage is what a node says of its addresses.
type Usage struct {
	// Revision is what Pods was counted under, and is on the node's disk. So a closed
	// block that has no pods will get none, even after a crash.
	Revision Revision
	// Pods counts them by block.
	Pods map[netip.Prefix]int
	// Waiting counts those that have found no address.
	Waiting int
	// Networks are those that the host is on.
	Networks []Network
}

// MaxNetworks bounds a Usage.
const MaxNetworks = 64

// Network is one that a host is on.
type Network struct {
	Link   string       `json:"link"`
	Prefix netip.Prefix `json:"prefix"`
}

// MeshAddress is the address that a node takes from its first block of a family.
func MeshAddress(block netip.Prefix) netip.Addr { return block.Masked().Addr().Next() }

// Presence is where a node was last found. It is a hint to be proved, and is
// never in the store.
type Presence struct {
	Candidates []Candidate `json:"candidates,omitempty"`
	NAT        NATKind     `json:"nat,omitempty"`
	// Seen is the address from which the node answered a server's challenge.
	// Unlike the candidates, the node cannot choose it.
	Seen    netip.AddrPort `json:"seen,omitzero"`
	Overlay Overlay        `json:"overlay,omitzero"`
}

// IsZero reports whether nothing is known of the node's whereabouts.
func (p Presence) IsZero() bool { return len(p.Candidates) == 0 && !p.Seen.IsValid() }

// Endpoint returns the address at which the node is most likely known to the
// world. It is for people to read: traffic follows probes alone.
func (p Presence) Endpoint() netip.AddrPort {
	if p.Seen.IsValid() {
		return p.Seen
	}
	for _, c := range p.Candidates {
		if c.Origin != OriginLocal || IsPublic(c.Addr.Addr()) {
			return c.Addr
		}
	}
	return netip.AddrPort{}
}
