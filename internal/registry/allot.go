package registry

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/twillnet/twill/internal/ipam"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/store"
)

// This file gives nodes their blocks, and takes them back.
//
// A block's record is taken before its node's lists it, and released after that no
// longer does. What a crash leaves between the two, the sweep releases.

func (r *Registry) decide(ranges []ipam.Range, n Node, usage model.Usage) ipam.Allotment {
	view := n.View()
	free := func(source string, pool ipam.RangePool) int64 {
		name := poolName{source, pool.Prefix.Addr().Is4()}
		if r.isKubernetes(pool, n) {
			return 0
		}
		if left := pool.Blocks() - r.supply.held(source, name.is4); left > 0 {
			return left
		}
		return int64(len(r.supply.leftovers(name, view.ID, n.Blocks)))
	}
	return ipam.Allot(ranges, free, ipam.Holder{
		Name: n.Name, Labels: n.Labels(), Blocks: view.Blocks, PodCIDRs: n.Kube.PodCIDRs, NodeIPs: n.Kube.NodeIPs, OneBlock: view.Windows,
		Pods: usage.Pods, Waiting: usage.Waiting, Current: usage.Pods != nil && usage.Revision == n.Revision,
	})
}

// isKubernetes reports whether Kubernetes allocates from a pool. The node's own Node may be the first to show that.
func (r *Registry) isKubernetes(pool ipam.RangePool, n Node) bool {
	isAdopted := func(podCIDR netip.Prefix) bool { return pool.Prefix.Overlaps(podCIDR) && r.isAdopted(podCIDR) }
	return r.supply.isForeign(pool.Prefix) || slices.ContainsFunc(n.Kube.PodCIDRs, isAdopted)
}

func (r *Registry) isAdopted(prefix netip.Prefix) bool {
	record, found := r.blocks.get(prefix.String())
	return found && record.value.Range == ""
}

// firstBlocks returns a joining node with its blocks.
func (r *Registry) firstBlocks(ctx context.Context, n Node, adopted []netip.Prefix) (Node, error) {
	if !r.supply.isKnown() {
		return n, errors.New("the server has not read the Nodes yet")
	}
	layout, _ := r.layout.get(layoutName)
	if n.Blocks, n.States = adopted, nil; len(adopted) > 0 {
		if err := r.adoptBlocks(ctx, layout.value, n); err != nil {
			return n, err
		}
	}
	n, err := r.regainBlocks(ctx, layout, n)
	if err != nil {
		return n, err
	}
	allotment := r.decide(layout.value.Ranges, n, model.Usage{})
	if len(adopted) == 0 {
		if err := r.whyStarved(n, allotment); err != nil {
			return n, err
		}
	}
	return r.carryOut(ctx, layout, n, allotment, true)
}

// regainBlocks gives a machine that has departed all of its blocks that are still free, as its pods may have run on.
func (r *Registry) regainBlocks(ctx context.Context, layout row[Layout], n Node) (Node, error) {
	former, _ := r.departures.get(string(n.Name))
	if !former.value.Node.IdentityKey.Equal(n.IdentityKey) {
		return n, nil
	}
	n.Blocks = slices.Clone(n.Blocks)
	for _, prefix := range former.value.Node.Blocks {
		source, _ := ipam.RangeAt(layout.value.Ranges, prefix)
		pool, _ := source.Pool(prefix.Addr().Is4())
		old, _ := r.blocks.get(prefix.String())
		isOffered := pool.Prefix.Overlaps(prefix) && pool.BlockBits == prefix.Bits() && !source.Terminating && !r.isKubernetes(pool, n)
		isFree := (old.value.Owner == 0 || old.value.Owner == n.ID()) && !slices.ContainsFunc(n.Blocks, prefix.Overlaps)
		if isOffered && isFree && len(n.Blocks) < model.MaxBlocks {
			if err := r.blocks.put(ctx, prefix.String(), block{Prefix: prefix, Range: source.Name, Owner: n.ID(), Since: time.Now()}, old.version); err != nil {
				return n, err
			}
			n.Blocks = append(n.Blocks, prefix)
		}
	}
	return n, r.confirmLayout(ctx, layout)
}

func (r *Registry) whyStarved(n Node, a ipam.Allotment) error {
	const cure = "add a ClusterCIDR for it"
	switch {
	case len(a.Starved) > 0 && r.supply.isForeign(a.Starved[0].Prefix), len(a.Blocks)+len(a.Starved) == 0 && n.Kube.UID != "":
		return Refuse(ReasonNotYet, "the Node %s has no spec.podCIDRs, and twill has no range of its own for it: see whether the controller manager's range is full, or %s", n.Name, cure)
	case len(a.Starved) > 0:
		return Refuse(ReasonInvalid, "the pod range %s has no free /%d block: delete a node that is gone, with 'twill delete node', or %s", a.Starved[0].Prefix, a.Starved[0].BlockBits, cure)
	case len(a.Blocks) == 0:
		return Refuse(ReasonInvalid, "no pod range matches the labels of %s: %s, or give it a --node-label that one selects", n.Name, cure)
	}
	return nil
}

// adoptBlocks takes the blocks that Kubernetes has given to a node. It gives out none
// that overlap, but may hand one on before twill has heard that its Node has gone.
func (r *Registry) adoptBlocks(ctx context.Context, layout Layout, n Node) error {
	if err := ipam.CheckBlocks(n.Blocks); err != nil {
		return Refuse(ReasonInvalid, "the Node's spec.podCIDRs cannot be used: %v", err)
	}
	if err := ipam.CheckOverlap(n.Blocks, layout.ReservedForServices()); err != nil {
		return Refuse(ReasonInvalid, "%v: give the controller manager another --cluster-cidr, and recreate the Node", err)
	}
	id, versions := n.ID(), map[netip.Prefix]store.Version{}
	for _, prefix := range n.Blocks {
		// Read before the search, so that a rival who comes between makes the write fail.
		old, _ := r.blocks.get(prefix.String())
		versions[prefix] = old.version
		if b, taken := r.blocks.find(func(b *block) bool { return b.Owner != 0 && b.Owner != id && b.Prefix.Overlaps(prefix) }); taken {
			holder, _ := r.byID(b.Owner)
			return Refuse(ReasonNotYet, "the Node's spec.podCIDRs overlap %s, which %s holds: if this lasts, delete and recreate one of the two Nodes", b.Prefix, cmp.Or(holder.value.Name, "another node"))
		}
	}
	for _, prefix := range n.Blocks {
		// twill itself may have filled the field in.
		source := r.ownSource(layout.Ranges, prefix)
		if err := r.blocks.put(ctx, prefix.String(), block{Prefix: prefix, Range: source, Owner: id, Since: time.Now()}, versions[prefix]); err != nil {
			return err
		}
	}
	return nil
}

// carryOut takes an allotment's new blocks, and returns the node as it is to be written.
func (r *Registry) carryOut(ctx context.Context, layout row[Layout], n Node, a ipam.Allotment, joining bool) (Node, error) {
	listed := slices.Clone(n.Blocks)
	for _, take := range a.Takes {
		prefix, err := r.takeBlock(ctx, take, n, listed, joining)
		if err != nil {
			return n, err
		}
		a.Blocks[take.At].Prefix, listed = prefix, append(listed, prefix)
	}
	if len(a.Takes) > 0 {
		if err := r.confirmLayout(ctx, layout); err != nil {
			return n, err
		}
	}
	return n.with(a.Blocks), nil
}

// confirmLayout follows the taking of blocks. Whoever deletes a range writes first and then looks
// for its blocks. This goes the other way round, so at least one of the two sees the other.
func (r *Registry) confirmLayout(ctx context.Context, layout row[Layout]) error {
	_, stored, err := read[Layout](ctx, r.store, layoutName)
	if err != nil || stored.Version == layout.version {
		return err
	}
	return r.layout.settle(ctx, layoutName, layout.version, store.ErrConflict)
}

func (n Node) with(blocks []model.Block) Node {
	n.Blocks, n.States = nil, map[netip.Prefix]BlockState{}
	for _, b := range blocks {
		if n.Blocks = append(n.Blocks, b.Prefix); b.Rank != 0 || b.Kept != "" {
			n.States[b.Prefix] = BlockState{Rank: b.Rank, Kept: b.Kept}
		}
	}
	return n
}

func (r *Registry) takeBlock(ctx context.Context, take ipam.Take, n Node, listed []netip.Prefix, joining bool) (netip.Prefix, error) {
	name, id := poolName{take.Range, take.Pool.Prefix.Addr().Is4()}, n.ID()
	former, _ := r.departures.get(string(n.Name))
	prefix, found := r.supply.choose(name, take.Pool, former.value.Node.Blocks)
	if leftovers := r.supply.leftovers(name, id, listed); len(leftovers) > 0 && leftovers[0].Bits() == take.Pool.BlockBits && take.Pool.Prefix.Overlaps(leftovers[0]) {
		prefix, found = leftovers[0], true
	}
	old, _ := r.blocks.get(prefix.String())
	if !found || old.value.Owner != 0 && old.value.Owner != id {
		return prefix, store.ErrConflict // another server has been quicker
	}
	// Written also when it is already the owner's, so that no sweep takes it for an orphan.
	taken := block{Prefix: prefix, Range: take.Range, Owner: id, Since: time.Now()}
	if joining {
		taken.Join = n.Revision
	}
	// A join that tries again is no rival to itself.
	taken.Retaken = old.value.Owner == id && (old.value.Retaken || old.value.Join != 0 && old.value.Join != taken.Join)
	return prefix, r.blocks.put(ctx, prefix.String(), taken, old.version)
}

// Allot fits a member's blocks to the ranges, its labels and its pods. Where they fit already it writes nothing.
func (r *Registry) Allot(ctx context.Context, id model.NodeID, usage model.Usage) error {
	if !r.supply.isKnown() {
		return nil
	}
	return retry(func() error {
		found, member := r.byID(id)
		if !member {
			return nil
		}
		old := found.value
		layout, _ := r.layout.get(layoutName)
		allotment := r.decide(layout.value.Ranges, old, usage)
		n := old.with(allotment.Blocks)
		sameBlocks := slices.Equal(n.Blocks, old.Blocks) && maps.Equal(n.States, old.States)
		if sameBlocks && slices.Equal(old.Networks, usage.Networks) {
			return nil
		}

		r.writing.Lock()
		defer r.writing.Unlock()
		ctx, cancel := context.WithTimeout(ctx, takeLimit)
		defer cancel()
		// As they are now: another server may give one back to this node as soon as it is unlisted.
		var returned []row[block]
		for _, prefix := range old.Blocks {
			if b, _ := r.blocks.get(prefix.String()); b.value.Owner == id && b.value.mayRelease() && !slices.Contains(n.Blocks, prefix) {
				returned = append(returned, b)
			}
		}
		n, err := r.carryOut(ctx, layout, old, allotment, false)
		if err != nil {
			return err
		}
		if n.Networks = usage.Networks; !sameBlocks {
			n.Revision++
		}
		if err := r.nodes.put(ctx, string(n.Name), n, found.version); err != nil {
			return err
		}
		for _, b := range returned {
			b.value.Owner, b.value.Since = 0, time.Now()
			if err := r.blocks.put(ctx, b.value.Prefix.String(), b.value, b.version); err != nil && !errors.Is(err, store.ErrConflict) {
				return err
			}
		}
		return nil
	})
}
