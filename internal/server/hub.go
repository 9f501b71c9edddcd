package server

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"time"

	"go4.org/netipx"

	"github.com/twillnet/twill/internal/control"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/wake"
	"github.com/twillnet/twill/internal/wire"
	"github.com/twillnet/twill/internal/wire/pb"
)

var (
	errRemoved  = errors.New("the node has been removed")
	errReplaced = errors.New("another connection with this node's key has taken over: if this repeats, two machines share one data directory")
)

// hub holds the view, and tracks what each connected agent has yet to be told.
// A slow agent costs one number, however many changes it has missed.
type hub struct {
	mu       sync.Mutex
	nodes    map[model.NodeID]*hubNode
	watchers map[model.NodeID]*watcher
	journal  journal
	servers  []model.Server
	cutOff   bool
	unready  []model.HostPort
	// followed says that some server keeps the nodes' settings true.
	followed bool
	// ranges leaves out the blocks that lie in no pod range. allRanges has them, or is nil until needed.
	ranges    model.Ranges
	allRanges *pb.Ranges
	// changed hears of every change to a node or its session. It must not block.
	changed func()
}

type hubNode struct {
	model.Node
	settings model.Settings
	// left is when its last session ended or, before any, when the hub heard of it.
	left time.Time
	// replaced has the latest times at which a session took over from one that still stood.
	replaced []time.Time
}

// maxReplacements tell two machines with one key from one that has reconnected.
const maxReplacements = 6

type watcher struct {
	// told is the journal's last entry that it has had.
	told                       uint64
	rangesStale, briefingStale bool
	// report is nil unless this is the server that the agent reports to.
	report *model.Report
	wake   chan struct{}
	stop   context.CancelCauseFunc
	calls  *control.Calls
}

func newHub() *hub {
	return &hub{nodes: map[model.NodeID]*hubNode{}, watchers: map[model.NodeID]*watcher{}, changed: func() {}}
}

func (h *hub) setRanges(r model.Ranges) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !reflect.DeepEqual(h.ranges, r) {
		h.ranges = r
		h.markRangesStale()
	}
}

func (h *hub) markRangesStale() {
	h.allRanges = nil
	for _, w := range h.watchers {
		w.rangesStale = true
		wake.Nudge(w.wake)
	}
}

// straysOf returns the blocks that Kubernetes has cut from a range which twill does not know.
func straysOf(blocks, ranges []netip.Prefix) []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(blocks), func(block netip.Prefix) bool { return model.CoversAll(ranges, block) })
}

func (h *hub) strayBlocks(n model.Node) []netip.Prefix { return straysOf(n.Prefixes(), h.ranges.Pods) }

func (h *hub) encodedRanges() *pb.Ranges {
	if h.allRanges == nil {
		var strays netipx.IPSetBuilder
		for _, n := range h.nodes {
			for _, block := range h.strayBlocks(n.Node) {
				strays.AddPrefix(block)
			}
		}
		joined, _ := strays.IPSet() // it fails only for an invalid prefix
		all := h.ranges
		all.Pods = slices.Concat(all.Pods, joined.Prefixes())
		h.allRanges = wire.EncodeRanges(all)
	}
	return h.allRanges
}

func (h *hub) setServers(servers []model.Server) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !reflect.DeepEqual(h.servers, servers) {
		h.servers = servers
		h.markBriefingsStale()
	}
}

func (h *hub) setCutOff(cutOff bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.cutOff != cutOff {
		h.cutOff = cutOff
		h.markBriefingsStale()
	}
}

func (h *hub) isCutOff() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.cutOff
}

func (h *hub) setFollowed(followed bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.followed != followed {
		h.followed = followed
		h.markBriefingsStale()
	}
}

func (h *hub) markBriefingsStale() {
	for _, w := range h.watchers {
		w.briefingStale = true
		wake.Nudge(w.wake)
	}
}

func (h *hub) setNode(n model.Node, settings model.Settings) {
	h.mu.Lock()
	defer h.mu.Unlock()
	held := h.nodes[n.ID]
	if held == nil {
		held = &hubNode{left: time.Now()}
		h.nodes[n.ID] = held
	}
	if !slices.Equal(h.strayBlocks(held.Node), h.strayBlocks(n)) {
		h.markRangesStale()
	}
	if w := h.watchers[n.ID]; w != nil && !maps.Equal(held.settings, settings) {
		w.briefingStale = true
		wake.Nudge(w.wake)
	}
	// Much of a record is not in the view.
	if n.Presence, held.settings = held.Presence, settings; !reflect.DeepEqual(n, held.Node) {
		h.publish(n)
	}
	h.changed()
}

func (h *hub) publish(n model.Node) {
	h.nodes[n.ID].Node = n
	h.record(n.ID, wire.PackNode(n))
}

func (h *hub) record(id model.NodeID, packed wire.PackedNode) {
	h.journal.add(id, packed)
	h.changed()
	for _, w := range h.watchers {
		wake.Nudge(w.wake)
	}
}

func (h *hub) removeNode(id model.NodeID) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if w := h.watchers[id]; w != nil {
		w.stop(errRemoved)
		delete(h.watchers, id)
	}
	if n := h.nodes[id]; n != nil && len(h.strayBlocks(n.Node)) > 0 {
		h.markRangesStale()
	}
	delete(h.nodes, id)
	toldAll := h.journal.last
	for _, w := range h.watchers {
		toldAll = min(toldAll, w.told)
	}
	h.journal.forgetRemovals(toldAll)
	h.record(id, nil)
}

// setPresence takes the part of a node's presence that the node itself reports.
func (h *hub) setPresence(id model.NodeID, p model.Presence) {
	h.mu.Lock()
	defer h.mu.Unlock()
	old := h.nodes[id]
	if old == nil {
		return
	}
	n := old.Node
	if n.Presence.Candidates, n.Presence.NAT = p.Candidates, p.NAT; n.Windows && p.Overlay.Serial != 0 {
		n.Presence.Overlay = p.Overlay
	}
	if !reflect.DeepEqual(n.Presence, old.Presence) {
		h.publish(n)
	}
}

func (h *hub) setSeen(id model.NodeID, addr netip.AddrPort) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if old := h.nodes[id]; old != nil && old.Presence.Seen != addr && addr.Addr().IsGlobalUnicast() {
		n := old.Node
		n.Presence.Seen = addr
		h.publish(n)
	}
}

func (h *hub) setReport(w *watcher, r model.Report) {
	h.mu.Lock()
	defer h.mu.Unlock()
	w.report = &r
	h.changed()
}

// nodeState is what one server knows of an agent at first hand.
type nodeState struct {
	presence  model.Presence
	connected bool
	left      time.Time
	report    *model.Report
	// calls is nil unless the agent is connected, and takes any.
	calls    *control.Calls
	replaced []time.Time
}

func (h *hub) state(id model.NodeID) (s nodeState) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if n := h.nodes[id]; n != nil {
		s.presence, s.left, s.replaced = n.Presence, n.left, slices.Clone(n.replaced)
	}
	if w := h.watchers[id]; w != nil {
		s.connected, s.report, s.calls = true, w.report, w.calls
	}
	return s
}

// watch returns the whole view, and a watcher for what changes after it.
func (h *hub) watch(id model.NodeID, stop context.CancelCauseFunc, calls *control.Calls) (*watcher, delta, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.nodes[id] == nil {
		return nil, delta{}, errRemoved
	}
	if old := h.watchers[id]; old != nil {
		old.stop(errReplaced)
		n := h.nodes[id]
		n.replaced = append(n.replaced[max(0, len(n.replaced)+1-maxReplacements):], time.Now())
	}
	w := &watcher{told: h.journal.last, briefingStale: true, wake: make(chan struct{}, 1), stop: stop, calls: calls}
	h.watchers[id] = w
	nodes, _ := h.journal.since(0)
	return w, delta{&pb.Update{Snapshot: true, Ranges: h.encodedRanges()}, nodes}, nil
}

func (h *hub) unwatch(id model.NodeID, w *watcher) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.watchers[id] == w {
		delete(h.watchers, id)
		h.nodes[id].left = time.Now()
	}
}

// briefing returns nil if it has not changed since the last call.
func (h *hub) briefing(id model.NodeID, w *watcher) *pb.Briefing {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !w.briefingStale || h.nodes[id] == nil {
		return nil
	}
	w.briefingStale = false
	briefing := model.Briefing{Servers: h.servers, CutOff: h.cutOff, Unready: h.unready}
	if h.followed {
		briefing.Settings = h.nodes[id].settings
	}
	return wire.EncodeBriefing(briefing)
}

// delta is an update, with its nodes apart.
type delta struct {
	*pb.Update
	nodes []wire.PackedNode
}

// changes returns what has changed since the last call.
func (h *hub) changes(w *watcher) delta {
	h.mu.Lock()
	defer h.mu.Unlock()
	d := delta{Update: new(pb.Update)}
	if w.rangesStale {
		d.Ranges, w.rangesStale = h.encodedRanges(), false
	}
	d.nodes, d.Removed = h.journal.since(w.told)
	w.told = h.journal.last
	return d
}

// pace is how long a session rests after a delta of so many nodes. A burst of changes then shares a message, and
// a stream of them takes a bounded share of the server. In a storm, as after a restart, most of the cost is by the message.
func (h *hub) pace(nodes int) time.Duration {
	const least, perAgent, storm, mostSlowed = 20 * time.Millisecond, 100 * time.Microsecond, 8, 10
	h.mu.Lock()
	defer h.mu.Unlock()
	return max(least, time.Duration(len(h.watchers)*min(1+nodes/storm, mostSlowed))*perAgent)
}
