package model

import (
	"net/netip"
	"slices"
)

// Ranges are the cluster's address ranges.
type Ranges struct {
	Pods     []netip.Prefix `json:"pods"`
	Services []netip.Prefix `json:"services"`
	Trust    Trust          `json:"trust,omitzero"`
	// CarriedPorts are TCP ports. See Node.Internal.
	CarriedPorts []uint16 `json:"carriedPorts,omitempty"`
	API          API      `json:"api,omitzero"`
	// Policies says that NetworkPolicy is enforced.
	Policies bool `json:"policies,omitempty"`
}

// View is what an agent knows of its cluster, itself included.
type View struct {
	Ranges Ranges          `json:"ranges"`
	Nodes  map[NodeID]Node `json:"nodes"`
}

// Update is a change to a View.
type Update struct {
	// Snapshot says that Nodes is the whole membership.
	Snapshot bool
	// Ranges is nil when they have not changed.
	Ranges  *Ranges
	Nodes   []Node
	Removed []NodeID
}

// Apply changes the view, and returns the nodes that left it.
func (v *View) Apply(u Update) (removed []NodeID) {
	if u.Ranges != nil {
		v.Ranges = *u.Ranges
	}
	before := v.Nodes
	if u.Snapshot || v.Nodes == nil {
		v.Nodes = make(map[NodeID]Node, len(u.Nodes))
	}
	for _, n := range u.Nodes {
		// A server that has just started has not heard from everyone yet.
		known := before[n.ID].Presence
		overlay := newer(known.Overlay, n.Presence.Overlay)
		if n.Presence.IsZero() {
			n.Presence = known
		}
		n.Presence.Overlay = overlay
		v.Nodes[n.ID] = n.carried()
	}
	for _, id := range u.Removed {
		if _, ok := v.Nodes[id]; ok && !u.Snapshot {
			removed = append(removed, id)
		}
		delete(v.Nodes, id)
	}
	if u.Snapshot {
		for id := range before {
			if _, ok := v.Nodes[id]; !ok {
				removed = append(removed, id)
			}
		}
	}
	return removed
}

// Hints returns what a second source adds to the view: where its nodes are. What that
// source knew before it was asked may be old, so a snapshot only fills gaps.
func (v *View) Hints(u Update) (hints Update) {
	for _, n := range u.Nodes {
		known, ok := v.Nodes[n.ID]
		moved := len(n.Presence.Candidates) > 0 && !slices.Equal(known.Presence.Candidates, n.Presence.Candidates) && (!u.Snapshot || len(known.Presence.Candidates) == 0)
		if ok && (moved || n.Presence.Overlay.Serial > known.Presence.Overlay.Serial) {
			if known.Presence.Overlay = n.Presence.Overlay; moved {
				known.Presence = n.Presence
			}
			hints.Nodes = append(hints.Nodes, known)
		}
	}
	return hints
}

func newer(known, told Overlay) Overlay {
	if told.Serial > known.Serial {
		return told
	}
	return known
}

// Find returns the node with a name.
func (v *View) Find(name NodeName) (Node, bool) {
	for _, n := range v.Nodes {
		if n.Name == name {
			return n, true
		}
	}
	return Node{}, false
}

// CoversAll reports whether one of the prefixes contains the whole of inner.
func CoversAll(prefixes []netip.Prefix, inner netip.Prefix) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Bits() <= inner.Bits() && p.Overlaps(inner) })
}

// Covers reports whether any of the prefixes contains addr.
func Covers(prefixes []netip.Prefix, addr netip.Addr) bool {
	for _, p := range prefixes {
		if p.Contains(addr) {
			return true
		}
	}
	return false
}
