package traverse

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/wire"
)

// This file keeps the node attached to its relays.

const (
	// bindTimeout is how long a relay may keep quiet, beyond two round trips, before
	// the UDP leg counts as lost.
	bindTimeout = 1500 * time.Millisecond
	// checkInterval keeps many pairs that doubt at once from each asking the relays.
	checkInterval = 300 * time.Millisecond
	// maxRelayPeers bounds an idle node's keep-alives. Every node takes the same ones.
	maxRelayPeers = 16
	maxRelayAddrs = 4

	// standbyAfter is how long a node goes without any relay before it starts to
	// keep up to maxStandby pairs awake. With no relay nobody can ask it to open
	// its NAT, so it holds it open.
	standbyAfter = 2 * time.Second
	maxStandby   = 32
)

// Server is a twill server, as a relay and as a STUN server.
type Server struct {
	ID        model.NodeID
	Addrs     []netip.AddrPort
	Observers []netip.AddrPort
}

type relay struct {
	Server
	// isServer says that the relay also takes TLS legs.
	isServer bool
	stream   bool

	bound  bool
	path   model.Path
	ticket wire.Ticket

	asked map[wire.Tx]question
	// floor follows the least delay.
	delay, floor time.Duration
	waiting      time.Time // since when a Bind has gone unanswered
	nextBind     time.Time
}

// interval is short for a server, since that is how an idle node learns that its
// public address has changed, and until then nobody can reach it.
func (r *relay) interval() time.Duration {
	if r.isServer {
		return keepAlive / 3
	}
	return keepAlive
}

func (r *relay) timeout() time.Duration { return bindTimeout + 2*r.delay }

func (r *relay) has(leg model.Leg) bool {
	if leg == model.LegTLS {
		return r.stream
	}
	return r.bound
}

func (m *Machine) relay(id model.NodeID) *relay {
	if i := slices.IndexFunc(m.relays, func(r *relay) bool { return r.ID == id }); i >= 0 {
		return m.relays[i]
	}
	return nil
}

// SetServer adds a server or updates it.
func (m *Machine) SetServer(now time.Time, s Server) {
	m.now = now
	m.setRelay(s, true)
	m.syncObservers()
}

// RemoveServer forgets a server.
func (m *Machine) RemoveServer(now time.Time, id model.NodeID) {
	if m.now = now; m.relay(id) != nil {
		m.removeRelay(id)
		m.syncObservers()
	}
}

// SetStream says whether the node has a TLS leg to a server.
func (m *Machine) SetStream(now time.Time, id model.NodeID, up bool) {
	m.now = now
	if r := m.relay(id); r != nil {
		if r.stream = up; !up {
			m.checkRelays(false) // the server may have gone altogether
		}
		m.legsChanged()
	}
}

func (m *Machine) setRelay(s Server, isServer bool) {
	r := m.relay(s.ID)
	if r == nil {
		r = &relay{isServer: isServer, asked: map[wire.Tx]question{}}
		m.relays = append(m.relays, r)
	} else if slices.Equal(r.Addrs, s.Addrs) && !isServer {
		return
	}
	r.Server, r.waiting, r.nextBind = s, time.Time{}, m.now
	m.advanceRelay(r)
}

func (m *Machine) removeRelay(id model.NodeID) {
	if m.relay(id) != nil {
		m.relays = slices.DeleteFunc(m.relays, func(r *relay) bool { return r.ID == id })
		m.do(SetBinding{Relay: id})
		m.legsChanged()
	}
}

// setRelayPeer follows whether a member offers to relay.
func (m *Machine) setRelayPeer(id model.NodeID, offers bool) {
	switch i, known := slices.BinarySearch(m.relayPeers, id); {
	case offers && !known:
		m.relayPeers = slices.Insert(m.relayPeers, i, id)
	case !offers && known:
		m.relayPeers = slices.Delete(m.relayPeers, i, i+1)
		m.removeRelay(id)
	case !offers:
		return
	}
	for i, id := range m.relayPeers {
		if i >= maxRelayPeers {
			m.removeRelay(id)
			continue
		}
		s := Server{ID: id}
		for _, c := range m.peers[id].hint.Candidates {
			if m.mayProbe(c.Addr) && len(s.Addrs) < maxRelayAddrs {
				s.Addrs = append(s.Addrs, c.Addr)
			}
		}
		m.setRelay(s, false)
	}
}

// checkRelays asks every relay at once whether it still hears the node.
func (m *Machine) checkRelays(streamsToo bool) {
	if streamsToo {
		m.do(CheckStreams{})
	}
	for _, r := range m.relays {
		if !m.within(r.waiting, r.timeout()*m.ownSlowness()) {
			r.waiting, r.nextBind = time.Time{}, m.now
			m.advanceRelay(r)
		}
	}
}

// suspectRelays is checkRelays for a pair in trouble, whose cause may be that
// this node's public address has changed.
func (m *Machine) suspectRelays() {
	if !m.within(m.lastCheck, checkInterval*m.slowness()) {
		m.lastCheck = m.now
		m.checkRelays(!m.IsStrained())
	}
}

func (m *Machine) advanceRelay(r *relay) {
	if m.passed(r.nextBind) {
		first := r.waiting.IsZero()
		if first {
			r.waiting = m.now
		}
		waited := m.now.Sub(r.waiting)
		if r.nextBind = m.now.Add(retryInterval); waited >= r.timeout()*m.ownSlowness() {
			r.nextBind = m.now.Add(min(waited, r.interval()))
			if r.bound {
				r.bound = false
				m.legsChanged()
			}
		}
		m.askToBind(r, first)
	}
	m.wakeAt(r.nextBind)
}

// askToBind tries first the address that works, or else those of IPv4: it has less
// overhead, and is the family whose NAT the keep-alives must hold open.
func (m *Machine) askToBind(r *relay, first bool) {
	if len(r.asked) > 8*maxRelayAddrs {
		clear(r.asked)
	}
	try := func(wanted func(netip.AddrPort) bool) (sent bool) {
		for _, addr := range r.Addrs {
			if path, _, ok := m.pathTo(m.config.Port, addr); ok && wanted(addr) && m.mayAsk(r, addr) {
				m.sendBind(r, path, r.ticket)
				sent = true
			}
		}
		return sent
	}
	if first && r.bound && try(func(a netip.AddrPort) bool { return a == r.path.Remote }) {
		return
	}
	if first && try(func(a netip.AddrPort) bool { return a.Addr().Is4() }) {
		return
	}
	try(func(netip.AddrPort) bool { return true })
}

// mayAsk rations the Binds to addresses that a member has named and that have not
// answered. Every node sends them, so they add up.
func (m *Machine) mayAsk(r *relay, addr netip.AddrPort) bool {
	if r.isServer || r.bound && addr == r.path.Remote {
		return true
	}
	member := m.peers[r.ID]
	m.touch(member)
	return member.binds.AllowN(m.now, 1)
}

func (m *Machine) sendBind(r *relay, path model.Path, ticket wire.Ticket) {
	tx := wire.Tx(m.random.Uint64())
	r.asked[tx] = question{path: path, sent: m.now}
	m.do(Send{Path: path, Envelope: wire.Envelope{From: m.config.Self, To: r.ID, Message: wire.Bind{Tx: tx, Ticket: ticket}}})
}

func (m *Machine) receiveBound(via model.Path, from model.NodeID, bound wire.Bound) {
	r := m.relay(from)
	if r == nil || r.asked[bound.Tx].path != via || !m.within(r.asked[bound.Tx].sent, pongTimeout) {
		return
	}
	r.delay = m.now.Sub(r.asked[bound.Tx].sent)
	r.floor = min(r.delay, cmp.Or(r.floor, r.delay)+(r.delay-r.floor)/64)
	clear(r.asked) // the first address to answer wins
	if !bound.Confirmed {
		m.sendBind(r, via, bound.Ticket)
		return
	}
	r.waiting, r.nextBind = time.Time{}, m.now.Add(r.interval())
	if r.bound && r.ticket == bound.Ticket && r.path == via {
		return
	}
	if r.isServer && !r.path.IsZero() {
		// The server sees the node somewhere new, or again.
		m.startSurvey()
		m.do(CheckStreams{})
	}
	r.bound, r.path, r.ticket = true, via, bound.Ticket
	m.do(SetBinding{Relay: r.ID, Path: via, Ticket: r.ticket})
	m.legsChanged()
}

// legsChanged lets the pairs know that a way to a relay has come or gone.
func (m *Machine) legsChanged() {
	if slices.ContainsFunc(m.relays, func(r *relay) bool { return r.bound || r.stream }) {
		m.isolated, m.standby = time.Time{}, false
	} else if m.isolated.IsZero() {
		m.isolated = m.now
		m.wakeAt(m.now.Add(standbyAfter))
	}
	for _, p := range slices.Clone(m.awake) {
		p.standby = p.standby && m.standby
		p.dropWhere(func(t *trial) bool {
			r := m.relay(t.path.Relay)
			return t.path.IsRelayed() && (r == nil || !r.has(t.path.Near))
		})
		if !p.isSoundlyDirect() {
			p.probeRelays(burstTries)
		}
		p.advance()
	}
}

// isolatedFor reports whether no relay has answered for at least d.
func (m *Machine) isolatedFor(d time.Duration) bool {
	return !m.isolated.IsZero() && !m.within(m.isolated, d)
}

func (m *Machine) advanceStandby() {
	if m.standby || m.isolated.IsZero() {
		return
	}
	if !m.isolatedFor(standbyAfter) {
		m.wakeAt(m.isolated.Add(standbyAfter))
		return
	}
	m.standby = true
	recentFirst := slices.SortedFunc(maps.Values(m.peers), func(a, b *peer) int {
		return cmp.Or(b.memory.Traffic.Compare(a.memory.Traffic), cmp.Compare(a.id, b.id))
	})
	for _, known := range recentFirst[:min(len(recentFirst), maxStandby)] {
		p := m.wake(known)
		p.standby = true
		p.reconsider()
	}
}

// RelayState says which of the node's legs to a relay work.
type RelayState struct {
	Server
	IsServer, UDP, TLS bool
	// Waiting says that the last question by UDP has had no answer yet.
	Waiting bool
}

// Relays lists the relays that the node tries to stay attached to.
func (m *Machine) Relays() (states []RelayState) {
	for _, r := range m.relays {
		states = append(states, RelayState{Server: r.Server, IsServer: r.isServer, UDP: r.bound, TLS: r.stream, Waiting: !r.waiting.IsZero()})
	}
	return states
}
