package agent

import (
	"context"
	"crypto/rand"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/twillnet/twill/internal/control"
	"github.com/twillnet/twill/internal/hostnet"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/plan"
	"github.com/twillnet/twill/internal/traverse"
	"github.com/twillnet/twill/internal/tunnel"
)

// loop turns the view and the proved paths into what the engine and the host should do.
type loop struct {
	agent    *Agent
	log      *slog.Logger
	self     model.NodeID
	underlay *tunnel.Underlay
	engine   tunnel.Engine
	machine  *traverse.Machine

	uplinks *uplinks
	locator *locator
	saver   *saver

	tasks      chan func()
	updates    updateQueue
	usageStale chan struct{}
	done       <-chan struct{}

	view model.View
	// carried is plan.Carried of the view.
	carried map[model.NodeID][]netip.Prefix
	// servers names each run of a server that the node is attached to.
	servers    map[model.NodeID]string
	routes     map[model.NodeID]model.Path
	pathMTU    map[model.NodeID]int
	podMTU     int
	neighbours map[model.NodeID]model.Neighbour
	detours    []model.Detour
	changes    pathChanges
	// hasShortcuts is for the goroutine that watches their traffic.
	hasShortcuts atomic.Bool
	// savedPeers is what the disk has of them.
	savedPeers map[model.NodeID]traverse.Memory
	resumed    bool
	// These are dealt with after each event.
	planStale, savedStale bool
}

func newLoop(ctx context.Context, a *Agent, underlay *tunnel.Underlay, engine tunnel.Engine) *loop {
	l := &loop{
		agent: a, log: a.log, self: a.member.id(), underlay: underlay, engine: engine,
		saver: &saver{dir: a.stateDir(), report: a.reporter(problemDisk, "cannot save the view"), next: newLatest[savedState]()},
		tasks: make(chan func(), 64), updates: updateQueue{waiting: make(chan struct{}, 1)}, done: ctx.Done(), servers: map[model.NodeID]string{},
		routes: map[model.NodeID]model.Path{}, pathMTU: map[model.NodeID]int{}, neighbours: map[model.NodeID]model.Neighbour{},
	}
	l.usageStale = make(chan struct{}, 1)
	l.saver.self, l.saver.saved = l.self, l.usageStale
	l.uplinks, l.locator = newUplinks(l), newLocator(l)
	config := traverse.Config{Self: l.self, Port: a.config.Port, Windows: a.isWindows, Guess: a.config.PortGuessing, Reach: l.locator.reach}
	config.IsVPN, config.LastNested, config.Device = l.locator.isVPN, engine.LastNested, engine.Device
	_, _ = rand.Read(config.Seed[:]) // never fails
	l.machine = traverse.New(time.Now(), config)
	return l
}

// post has task run on the loop's goroutine, unless the agent is stopping.
func (l *loop) post(task func()) {
	select {
	case l.tasks <- task:
	case <-l.done:
	}
}

func (l *loop) run(ctx context.Context) error {
	defer close(l.saver.next)
	hostLinks, err := hostnet.Links()
	if err != nil {
		return err
	}
	l.locator.setLinks(hostLinks)
	l.noteDetours()
	l.restore()

	timer := time.NewTimer(0)
	for {
		l.settle()
		timer.Reset(time.Until(l.machine.Deadline()))
		select {
		case <-ctx.Done():
			return nil
		case task := <-l.tasks:
			task()
		case <-l.updates.waiting:
			l.takeUpdates()
		case arrival := <-l.underlay.Arrivals():
			l.receive(arrival)
		case <-l.agent.balancer.Changed():
			l.noteDetours()
		case id := <-l.engine.Activity():
			l.noteTraffic(id)
		case <-timer.C:
			l.machine.Late(time.Since(l.machine.Deadline()))
			// After a stall, the answers that are waiting must count before any timeout does.
			for range len(l.underlay.Arrivals()) {
				l.receive(<-l.underlay.Arrivals())
			}
			l.machine.Tick(time.Now())
		}
	}
}

func (l *loop) noteTraffic(id model.NodeID) {
	l.savedStale = l.savedStale || time.Since(l.savedPeers[id].Traffic) > trafficSlack
	l.machine.Traffic(time.Now(), id)
	if l.engine.Stalled(id) {
		l.machine.Stalled(time.Now(), id)
	}
}

func (l *loop) planInput() plan.Input {
	return plan.Input{
		Self: l.self, View: &l.view, MTU: l.agent.config.MTU, PathMTU: l.pathMTU, Neighbours: l.neighbours,
		Offers: l.locator.offers, Addresses: l.locator.addresses, Networks: l.locator.networks, Detours: l.detours,
	}
}

func (l *loop) receive(a tunnel.Arrival) {
	if a.Observed.IsValid() {
		l.machine.Observe(time.Now(), a.Path.Remote, a.STUN, a.Observed)
	} else {
		l.machine.Receive(time.Now(), a.Path, a.Envelope)
	}
}

// settle carries out whatever the last event has made necessary.
func (l *loop) settle() {
	for _, action := range l.machine.Drain() {
		l.perform(action)
	}
	if _, member := l.view.Nodes[l.self]; !member {
		return
	}
	if l.planStale {
		l.podMTU, l.planStale = l.agent.host.replan(l), false
	}
	if l.savedStale {
		l.savedPeers, l.savedStale = l.machine.Memories(), false
		l.saver.next.put(savedState{View: model.View{Ranges: l.view.Ranges, Nodes: maps.Clone(l.view.Nodes)}, Peers: l.savedPeers})
	}
}

func (l *loop) applyUpdate(u model.Update) {
	l.keepOwnBlocks(u)
	// Most updates only say that a node has moved, which changes no route.
	reshaped := u.Snapshot || u.Ranges != nil || len(u.Removed) > 0 || slices.ContainsFunc(u.Nodes, func(n model.Node) bool {
		old, known := l.view.Nodes[n.ID]
		return !known || old.TunnelKey != n.TunnelKey || old.Revision != n.Revision || !slices.Equal(old.Blocks, n.Blocks) || !slices.Equal(old.Internal, n.Internal) ||
			old.Windows != n.Windows || old.Stage != n.Stage || n.Presence.Overlay.Serial > old.Presence.Overlay.Serial
	})
	stage := l.view.Nodes[l.self].Stage
	for _, id := range l.view.Apply(u) {
		l.removePeer(id)
	}
	if u.Ranges != nil || stage != l.view.Nodes[l.self].Stage {
		l.locator.publish()
	}
	if reshaped {
		l.configureEngine()
		l.agent.balancer.Update(&l.view)
		l.machine.SetTrust(time.Now(), l.view.TrustOf(l.self), l.view.Nodes[l.self].Prefixes())
	}
	for _, n := range u.Nodes {
		if l.underlay.Relay != nil && n.ID != l.self {
			l.underlay.Relay.Admit(n.ID)
		}
		if node, ok := l.view.Nodes[n.ID]; ok && n.ID != l.self {
			l.underlay.Keys.Add(n.ID, n.ProbeKey)
			l.machine.SetPeer(time.Now(), node)
		}
	}
	l.planStale, l.savedStale = l.planStale || reshaped, true
	if _, member := l.view.Nodes[l.self]; member && !l.resumed {
		l.resumed = true
		l.resume()
	}
}

func (l *loop) configureEngine() {
	l.carried = plan.Carried(&l.view)
	peers := make([]tunnel.Peer, 0, len(l.view.Nodes))
	for id, n := range l.view.Nodes {
		if id != l.self && !n.Windows {
			peers = append(peers, tunnel.Peer{ID: id, Key: n.TunnelKey, Prefixes: l.carried[id], Addresses: n.Addresses})
		}
	}
	if err := l.engine.SetPeers(peers); err != nil {
		l.log.Error("cannot set up the peers", "error", err)
	}
}

func (l *loop) removePeer(id model.NodeID) {
	l.underlay.Keys.Remove(id)
	l.machine.RemovePeer(time.Now(), id)
	if l.underlay.Relay != nil {
		l.underlay.Relay.Expel(id)
	}
	delete(l.routes, id)
	delete(l.pathMTU, id)
	delete(l.changes.last, id)
	delete(l.neighbours, id)
}

// addServer follows each start of a server, which then has a new ID and key.
func (l *loop) addServer(w control.Welcome, name string) {
	l.underlay.Keys.Add(w.ID, w.ProbeKey)
	l.servers[w.ID] = name
	l.machine.SetServer(time.Now(), traverse.Server{ID: w.ID})
}

func (l *loop) removeServer(id model.NodeID) {
	l.machine.RemoveServer(time.Now(), id)
	l.underlay.Keys.Remove(id)
	delete(l.servers, id)
}

func (l *loop) updateServer(s traverse.Server, node model.NodeName) {
	if _, attached := l.servers[s.ID]; !attached {
		return
	}
	l.machine.SetServer(time.Now(), s)
	if node == l.agent.Name() { // its pod is on this node, which thus is its second STUN port
		l.underlay.AnswerSTUN.Store(true)
		l.locator.followOwnServer(s.Addrs)
	}
}
