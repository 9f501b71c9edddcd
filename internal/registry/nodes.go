package registry

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"errors"
	"maps"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/twillnet/twill/internal/ipam"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/store"
)

// Node is a member. Its record is named after it, which binds the name to the
// first machine that joins with it.
type Node struct {
	Name        model.NodeName    `json:"name"`
	IdentityKey ed25519.PublicKey `json:"identityKey"`
	TunnelKey   model.Key         `json:"tunnelKey"`
	ProbeKey    model.Key         `json:"probeKey"`
	// Blocks are in the order in which they were given.
	Blocks []netip.Prefix `json:"blocks"`
	// States has those of the blocks that are not simply the first choice for new pods.
	States   map[netip.Prefix]BlockState `json:"states,omitempty"`
	Revision model.Revision              `json:"revision,omitempty,string"`
	// Networks are those that the machine is on, which no new range may overlap.
	Networks []model.Network `json:"networks,omitempty"`
	Token    pki.TokenID     `json:"token"`
	Joined   time.Time       `json:"joined"`
	Profile  Profile         `json:"profile"`
	Kube     Kube            `json:"kube,omitzero"`
	APIHosts APIHosts        `json:"apiHosts,omitzero"`
}

// BlockState is as in model.Block.
type BlockState struct {
	Rank int        `json:"rank,omitempty"`
	Kept model.Kept `json:"kept,omitempty"`
}

// Profile is what a node says of itself at each start.
type Profile struct {
	Version string       `json:"version"`
	Labels  model.Labels `json:"labels,omitempty"`
	Relay   bool         `json:"relay,omitempty"`
	Windows bool         `json:"windows,omitempty"`
}

// ID returns the node's name in packets.
func (n Node) ID() model.NodeID { return model.IDOf(n.IdentityKey) }

// Labels are its Node's, where it has one.
func (n Node) Labels() model.Labels {
	if n.Kube.UID != "" {
		return n.Kube.Labels
	}
	return n.Profile.Labels
}

// View returns the node as its peers see it.
func (n Node) View() model.Node {
	v := model.Node{ID: n.ID(), Name: n.Name, TunnelKey: n.TunnelKey, ProbeKey: n.ProbeKey, Relay: n.Profile.Relay, Windows: n.Profile.Windows, Internal: n.Kube.Internal, Stage: n.Kube.Stage, Revision: n.Revision}
	for _, prefix := range n.Blocks {
		v.Blocks = append(v.Blocks, model.Block{Prefix: prefix, Carrier: v.ID, Rank: n.States[prefix].Rank, Kept: n.States[prefix].Kept})
		if !slices.ContainsFunc(v.Addresses, func(a netip.Addr) bool { return a.Is4() == prefix.Addr().Is4() }) {
			v.Addresses = append(v.Addresses, model.MeshAddress(prefix))
		}
	}
	return v
}

// ban is named by the ID of a deleted node, and outlives it.
type ban struct {
	Name model.NodeName `json:"name"`
	Time time.Time      `json:"time"`
}

// Nodes lists the members by name.
func (r *Registry) Nodes() []Node {
	return r.nodes.sorted(func(a, b Node) int { return cmp.Compare(a.Name, b.Name) })
}

func (r *Registry) byID(id model.NodeID) (row[Node], bool) {
	name, ok := r.names.Load(id)
	if !ok {
		return row[Node]{}, false
	}
	found, ok := r.nodes.get(string(name.(model.NodeName)))
	return found, ok && found.value.ID() == id
}

// Member returns the node that holds an identity key.
func (r *Registry) Member(key ed25519.PublicKey) (Node, error) {
	id := model.IDOf(key)
	if b, banned := r.bans.get(id.String()); banned {
		return Node{}, Refuse(ReasonBanned, "node %s was deleted from the cluster on %s, and its key is banned", b.value.Name, b.value.Time.UTC().Format(time.DateOnly))
	}
	found, ok := r.byID(id)
	if !ok || !found.value.IdentityKey.Equal(key) {
		return Node{}, Refuse(ReasonUnauthenticated, "this machine is not a member of the cluster: start it with --token to join")
	}
	return found.value, nil
}

// Admit makes a member of a machine whose token has been checked. It is given blocks,
// unless it has some from Kubernetes. networks are those that the machine is on.
func (r *Registry) Admit(ctx context.Context, n Node, networks []ipam.Reserved) (Node, error) {
	adopted := n.Blocks
	if err := ipam.CheckOverlap(append(r.Layout().View().Pods, adopted...), networks); err != nil {
		return Node{}, Refuse(ReasonInvalid, "%v: take that network off this host (it may be left from another CNI), or give the pods another range, by a ClusterCIDR or a new cluster's --cluster-cidr", err)
	}
	r.writing.Lock()
	defer r.writing.Unlock()

	n.Joined, n.Revision = time.Now(), newRevision()
	err := retry(func() error {
		// An earlier attempt may have got through meanwhile, here or at another server.
		member, err := r.Member(n.IdentityKey)
		if err == nil {
			n = member
			return nil
		}
		if _, banned := r.bans.get(n.ID().String()); banned {
			return err
		}
		if err := r.checkUnique(n); err != nil {
			return err
		}
		// Blocks first, so that no peer ever sees a node without them.
		if n, err = r.firstBlocks(ctx, n, adopted); err != nil {
			return err
		}
		return r.nodes.put(ctx, string(n.Name), n, "")
	})
	if gone, ok := r.departures.get(string(n.Name)); ok && err == nil {
		_ = r.departures.remove(ctx, string(n.Name), gone.version) // beside a member it means nothing
	}
	// What a failure has taken is for the sweep: another server may have admitted the machine with those very blocks.
	return n, err
}

// newRevision is never zero, and comes neither before nor after any other.
func newRevision() model.Revision { return model.Revision(rand.Uint32N(math.MaxUint32)+1) << 32 }

func (r *Registry) checkUnique(n Node) error {
	own, sameID := r.byID(n.ID())
	if sameID && own.value.IdentityKey.Equal(n.IdentityKey) {
		return store.ErrConflict // its own record has just arrived
	}
	if _, taken := r.nodes.get(string(n.Name)); taken {
		return Refuse(ReasonInvalid, "the name %s belongs to another machine: choose another with --node-name, or run 'twill delete node %[1]s' on the server if this machine replaces it", n.Name)
	}
	if r.nodes.count() >= model.MaxNodes {
		return Refuse(ReasonInvalid, "the cluster has its limit of %d nodes: delete some", model.MaxNodes)
	}
	if _, shared := r.nodes.find(func(other *Node) bool { return other.TunnelKey == n.TunnelKey || other.ProbeKey == n.ProbeKey }); shared || sameID {
		return Refuse(ReasonInvalid, "another node has this machine's keys: if its disk is a copy, remove the agent folder in twill's data directory")
	}
	return nil
}

// SetProfile records what a member says of itself, if that is news.
func (r *Registry) SetProfile(ctx context.Context, id model.NodeID, p Profile) error {
	return r.change(ctx, id, func(n *Node) bool {
		old := n.Profile
		n.Profile = p
		return old.Version != p.Version || old.Relay != p.Relay || old.Windows != p.Windows || !maps.Equal(old.Labels, p.Labels)
	})
}

// change writes a member's record if edit reports that it has changed it.
func (r *Registry) change(ctx context.Context, id model.NodeID, edit func(*Node) bool) error {
	return retry(func() error {
		found, ok := r.byID(id)
		if !ok || !edit(&found.value) {
			return nil
		}
		return r.nodes.put(ctx, string(found.value.Name), found.value, found.version)
	})
}

// Delete removes a node, bans its key and releases its blocks.
func (r *Registry) Delete(ctx context.Context, name model.NodeName) (Node, error) {
	r.writing.Lock()
	defer r.writing.Unlock()
	found, ok := r.nodes.get(string(name))
	if gone, departed := r.departures.get(string(name)); departed && !ok {
		found.value, ok = gone.value.Node, true
	}
	if !ok {
		return Node{}, Refuse(ReasonInvalid, "there is no node %s: 'twill get nodes' lists them", name)
	}
	// The ban goes first: it is what a sweep finishes the deletion from.
	id := found.value.ID()
	if err := r.bans.put(ctx, id.String(), ban{Name: name, Time: time.Now()}, ""); err != nil && !errors.Is(err, store.ErrConflict) {
		return Node{}, err
	}
	return found.value, r.expel(ctx, id)
}

func (r *Registry) expel(ctx context.Context, id model.NodeID) error {
	return retry(func() error {
		if found, ok := r.byID(id); ok {
			return r.removeMember(ctx, found)
		}
		return nil
	})
}

// removeMember deletes a node's record, and then releases its blocks.
func (r *Registry) removeMember(ctx context.Context, found row[Node]) error {
	name, id := string(found.value.Name), found.value.ID()
	// As they are now: another server may give them back as soon as the node has gone.
	held := r.blocks.all()
	err := r.store.Delete(ctx, kindNode, name, found.version)
	if errors.Is(err, store.ErrNotFound) {
		// Whoever was quicker releases them, and what was read may be a return's.
		return r.nodes.settle(ctx, name, found.version, nil)
	}
	if err := r.nodes.settle(ctx, name, found.version, err); err != nil {
		return err
	}
	// One that it does not list may be for a join that another server is still writing.
	return r.releaseWhere(ctx, func(b block) bool {
		return b.Owner == id && b.mayRelease() && slices.Contains(found.value.Blocks, b.Prefix) && held[b.Prefix.String()].value == b
	})
}
