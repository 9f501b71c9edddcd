package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/traverse"
)

var errNotRunning = errors.New("this node is not connected to its cluster: see 'twill status'")

// ask runs question on the loop's goroutine, and waits for it.
func (a *Agent) ask(ctx context.Context, question func(*loop)) error {
	l := a.loop.Load()
	if l == nil {
		return errNotRunning
	}
	answered := make(chan struct{})
	select {
	case l.tasks <- func() { question(l); close(answered) }:
	case <-l.done:
	case <-ctx.Done():
	}
	select {
	case <-answered:
		return nil
	case <-l.done:
		return errors.New("twill is stopping")
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Status returns the node's state.
func (a *Agent) Status(ctx context.Context) (admin.Status, error) {
	status := admin.NewStatus()
	status.InPod = a.config.InPod
	balanced, problems := a.balancer.Status()
	status.Node, status.Balancer, status.Problems = a.Name(), balanced, append(a.problems.list(), problems...)
	if err := a.ask(ctx, func(l *loop) { l.describe(&status) }); err != nil && !errors.Is(err, errNotRunning) {
		return admin.Status{}, err
	}
	return status, nil
}

func (l *loop) describe(s *admin.Status) {
	self, presence, member := l.view.Nodes[l.self], l.machine.Presence(), l.agent.member
	s.Ready, s.Engine, s.Pods = l.agent.state.ready.Load(), l.engine.Name(), l.agent.pods.Count()
	s.Addresses, s.Blocks = append(s.Addresses, self.Addresses...), append(s.Blocks, self.Prefixes()...)
	s.MTU, s.Repairs, s.Closed = l.podMTU, l.agent.state.mended.totals(), l.closedBlocks()
	s.Migration = l.agent.migration()
	s.NAT, s.Candidates = presence.NAT, presence.Candidates
	s.CertificateExpires = member.certificate.Load().Leaf.NotAfter
	s.Servers = append(s.Servers, l.uplinks.describe()...)
	if err := l.uplinks.problem(); err != nil {
		s.Problems = append(s.Problems, err.Error())
	}
	for _, r := range l.machine.Relays() {
		s.Relays = append(s.Relays, admin.Relay{Name: l.relayName(r.ID), Server: r.IsServer, UDP: r.UDP, TLS: r.TLS})
	}
	for id, node := range l.view.Nodes {
		if id != l.self {
			s.Peers = append(s.Peers, l.describePeer(node))
		}
	}
	slices.SortFunc(s.Peers, func(a, b admin.Peer) int { return cmp.Compare(a.Name, b.Name) })
	l.agent.host.describe(l, s)
}

func (l *loop) summary() model.Report {
	r := model.Report{Ready: l.agent.state.ready.Load() && l.agent.state.usable.Load(), Engine: l.engine.Name(), Problems: l.agent.problems.list()}
	r.Problems = append(r.Problems, l.agent.balancer.Outages(time.Now())...)
	r.Migration = l.agent.migration()
	r.Direct, r.Relayed, r.Down = l.machine.Counts(time.Now())
	return r
}

// describePeer gives, for a pair that goes through a Windows node's carrier, the way to that.
func (l *loop) describePeer(node model.Node) admin.Peer {
	peer := l.describePair(node)
	if !node.Windows && !l.agent.isWindows || peer.Path == model.PathVXLAN {
		return peer
	}
	ward := node
	if l.agent.isWindows {
		ward = l.view.Nodes[l.self]
	}
	through := admin.Peer{Path: model.PathDown, Endpoint: peer.Endpoint, Reason: fmt.Sprintf("%s runs Windows, and has no Linux neighbour in a trusted range", ward.Name)}
	if id := ward.Presence.Overlay.Carrier; id == l.self || id == node.ID {
		through.Reason = fmt.Sprintf("%s runs Windows, and no probe crosses the link of its overlay", ward.Name)
	} else if l.view.RunsTunnel(id) {
		through = l.describePeer(l.view.Nodes[id])
		through.Carrier, through.Reason = through.Name, fmt.Sprintf("%s carries the traffic of %s, which runs Windows; to %[1]s: %[3]s", through.Name, ward.Name, through.Reason)
	}
	through.Name, through.Addresses, through.MTU = peer.Name, peer.Addresses, min(through.MTU, model.OverlayMTU)
	return through
}

func (l *loop) describePair(node model.Node) admin.Peer {
	r := l.machine.Report(time.Now(), node.ID)
	tunnelMTU, _ := l.planInput().Widest()
	peer := admin.Peer{
		Name: node.Name, Addresses: node.Addresses, Path: r.Kind, Endpoint: r.Endpoint,
		Link: r.Link, MTU: min(cmp.Or(r.MTU, tunnelMTU), l.podMTU), DelayMS: milliseconds(r.Delay), Reason: r.Reason,
	}
	if (r.Kind == model.PathDirect || r.Kind == model.PathRelay) && l.engine.Stalled(node.ID) {
		peer.Path, peer.Reason = model.PathDown, "it answers probes, but not WireGuard's handshakes"
	}
	if peer.ByFlannel = l.view.Nodes[l.self].Stage.LeavesToFlannel(node.Stage); peer.ByFlannel {
		peer.Reason = "flannel carries its traffic until both nodes are switched"
	}
	if r.Path.IsRelayed() {
		peer.Relay, peer.Transport = l.relayName(r.Path.Relay), max(r.Path.Near, r.Path.Far).String()
	}
	return peer
}

func (l *loop) relayName(id model.NodeID) string {
	if node, ok := l.view.Nodes[id]; ok {
		return string(node.Name)
	}
	return l.servers[id]
}

func legs(path model.Path) string { return path.Near.String() + "-" + path.Far.String() }

func milliseconds(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }

// Ping probes every way to a peer, and reports how each has fared.
func (a *Agent) Ping(ctx context.Context, name model.NodeName) (admin.PingResult, error) {
	var node model.Node
	var found, isSelf bool
	err := a.ask(ctx, func(l *loop) {
		node, found = l.view.Find(name)
		isSelf = node.ID == l.self
		l.machine.Explore(time.Now(), node.ID)
		if carrier, isCarried := l.view.Find(l.describePeer(node).Carrier); found && isCarried {
			l.machine.Explore(time.Now(), carrier.ID)
		}
	})
	switch {
	case err != nil:
		return admin.PingResult{}, err
	case !found:
		return admin.PingResult{}, fmt.Errorf("there is no node %s: 'twill status' lists them", name)
	case isSelf:
		return admin.PingResult{}, fmt.Errorf("%s is this node: name one of its peers", name)
	}

	// One second lets every burst of probes finish. A pair that is not direct gets
	// longer, but less than the time for which a Pong counts as proof.
	for start := time.Now(); ; {
		time.Sleep(250 * time.Millisecond)
		var result admin.PingResult
		if err := a.ask(ctx, func(l *loop) { result = l.describePing(node) }); err != nil {
			return admin.PingResult{}, err
		}
		if waited := time.Since(start); waited > 2500*time.Millisecond || waited > time.Second && isSettled(result) {
			return result, nil
		}
	}
}

func isSettled(r admin.PingResult) bool {
	return r.Path != model.PathRelay && r.Path != model.PathDown && len(r.Candidates) > 0 && r.Candidates[0].Works
}

func (l *loop) describePing(node model.Node) admin.PingResult {
	result := admin.PingResult{Peer: l.describePeer(node), Candidates: []admin.Attempt{}}
	attempts := l.machine.Attempts(time.Now(), node.ID)
	if (node.Windows || l.agent.isWindows) && l.describePair(node).Path != model.PathVXLAN {
		// The pair's own paths carry only probes. They show whether the peer is there, and why it is no neighbour.
		if result.Path != model.PathDown && !slices.ContainsFunc(attempts, func(a traverse.Attempt) bool { return a.Failure == "" }) {
			result.Path, result.Reason = model.PathDown, "it answers no probe"
		}
		for i := range attempts {
			attempts[i].Chosen = false
		}
		if carrier, isCarried := l.view.Find(result.Carrier); isCarried {
			own := slices.DeleteFunc(attempts, func(a traverse.Attempt) bool { return a.Kind != model.PathVXLAN })
			attempts = append(l.machine.Attempts(time.Now(), carrier.ID), own...)
		}
	}
	for _, a := range attempts {
		result.Candidates = append(result.Candidates, l.describeAttempt(a))
	}
	return result
}

func (l *loop) describeAttempt(a traverse.Attempt) admin.Attempt {
	out := admin.Attempt{Path: a.Kind, Link: a.Link, Works: a.Failure == "", Chosen: a.Chosen, DelayMS: milliseconds(a.Delay), Failure: a.Failure}
	if a.Path.IsRelayed() {
		out.Relay, out.Legs = l.relayName(a.Path.Relay), legs(a.Path)
	} else {
		out.Endpoint, out.Origin = a.Path.Remote, a.Origin
		out.Source = netip.AddrPortFrom(a.Path.Source, a.Path.Port)
	}
	return out
}
