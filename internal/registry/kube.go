package registry

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/twillnet/twill/internal/model"
)

// This file keeps what a cluster's Nodes mean for the members, so that it outlasts
// an outage of the API server.

// departureLasts is how long a machine can return without a token, and to its old blocks.
const departureLasts = 30 * 24 * time.Hour

// Kube is what a member's Node says. It is zero until there has been one.
type Kube struct {
	UID string `json:"uid"`
	// Internal are the InternalIPs that are carried over the mesh.
	Internal []netip.Addr   `json:"internal,omitempty"`
	Settings model.Settings `json:"settings,omitempty"`
	Labels   model.Labels   `json:"labels,omitempty"`
	// A block that is among PodCIDRs, or has one of NodeIPs, is never returned.
	PodCIDRs []netip.Prefix `json:"podCIDRs,omitempty"`
	NodeIPs  []netip.Addr   `json:"nodeIPs,omitempty"`
	Stage    model.Stage    `json:"stage,omitempty"`
}

// Equal takes empty and nil to be the same.
func (k Kube) Equal(other Kube) bool {
	return k.UID == other.UID && k.Stage == other.Stage && slices.Equal(k.Internal, other.Internal) && maps.Equal(k.Settings, other.Settings) &&
		maps.Equal(k.Labels, other.Labels) && slices.Equal(k.PodCIDRs, other.PodCIDRs) && slices.Equal(k.NodeIPs, other.NodeIPs)
}

// SetKube records what a member's Node says, if that is news.
func (r *Registry) SetKube(ctx context.Context, id model.NodeID, k Kube) error {
	return r.change(ctx, id, func(n *Node) bool {
		old := n.Kube
		n.Kube = k
		return !old.Equal(k)
	})
}

// Departure is named after a node whose Node was deleted.
type Departure struct {
	Node Node      `json:"node"`
	Time time.Time `json:"time"`
}

// Depart removes a member and releases its blocks, but bans no key. It does nothing
// if the member has meanwhile joined again, for another Node.
func (r *Registry) Depart(ctx context.Context, n Node) error {
	r.writing.Lock()
	defer r.writing.Unlock()
	return retry(func() error {
		found, ok := r.byID(n.ID())
		if !ok || found.value.Kube.UID != n.Kube.UID {
			return nil
		}
		name := string(found.value.Name)
		old, _ := r.departures.get(name)
		if err := r.departures.put(ctx, name, Departure{Node: found.value, Time: time.Now()}, old.version); err != nil {
			return err
		}
		return r.removeMember(ctx, found)
	})
}

// Departed returns the last member of a name, if it has departed.
func (r *Registry) Departed(name model.NodeName) (Node, bool) {
	found, ok := r.departures.get(string(name))
	return found.value.Node, ok
}

func (r *Registry) forgetDepartures(ctx context.Context, now time.Time) error {
	var errs []error
	for name, row := range r.departures.all() {
		if now.Sub(row.value.Time) > departureLasts {
			errs = append(errs, r.departures.remove(ctx, name, row.version))
		}
	}
	return errors.Join(errs...)
}

// Named returns the member of a name.
func (r *Registry) Named(name model.NodeName) (Node, bool) {
	found, ok := r.nodes.get(string(name))
	return found.value, ok
}
