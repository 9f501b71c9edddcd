package agent

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/links"
	"github.com/twillnet/twill/internal/model"
)

// This file tells a server how full the node's blocks are, so that it gives and takes them.

// usageRest lets a burst of pods share a message.
const usageRest = 25 * time.Millisecond

func (l *loop) tellUsage(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-l.agent.pods.Changed():
		case <-l.usageStale:
		}
		var usage model.Usage
		var known bool
		if l.agent.ask(ctx, func(l *loop) { usage, known = l.usage() }) == nil && known {
			l.uplinks.sendUsage(usage)
		}
		time.Sleep(usageRest)
	}
}

func (l *loop) usage() (model.Usage, bool) {
	self := l.view.Nodes[l.self]
	usage, known := l.agent.pods.Usage(self.Prefixes())
	// After a crash, an older view on the disk would open a block that has gone back.
	if usage.Revision != self.Revision || usage.Revision != model.Revision(l.saver.revision.Load()) {
		usage.Revision = self.Revision ^ 1<<63
	}
	for _, n := range links.Networks(l.locator.choice.Links()) {
		if addr := n.Prefix.Addr(); addr.IsGlobalUnicast() && !l.locator.insideCluster(addr) && !slices.Contains(usage.Networks, n) && len(usage.Networks) < model.MaxNetworks {
			usage.Networks = append(usage.Networks, n)
		}
	}
	return usage, known
}

// keepOwnBlocks takes back what a server that lags says of them. It may open one that has been returned.
func (l *loop) keepOwnBlocks(u model.Update) {
	have := l.view.Nodes[l.self]
	if i := slices.IndexFunc(u.Nodes, func(n model.Node) bool { return n.ID == l.self }); i >= 0 && u.Nodes[i].Revision.Before(have.Revision) {
		u.Nodes[i].Blocks, u.Nodes[i].Addresses, u.Nodes[i].Revision = have.Blocks, have.Addresses, have.Revision
	}
}

func (l *loop) closedBlocks() (closed []admin.ClosedBlock) {
	for _, b := range l.view.Nodes[l.self].Blocks {
		if b.Rank == model.Closed {
			usage, _ := l.agent.pods.Usage([]netip.Prefix{b.Prefix})
			closed = append(closed, admin.ClosedBlock{Block: b.Prefix, Pods: usage.Pods[b.Prefix], Why: b.Kept.Explain()})
		}
	}
	return closed
}
