package tunnel

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gaissmai/bart"

	"github.com/twillnet/twill/internal/hostnet"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/udp"
	"github.com/twillnet/twill/internal/wake"
	"github.com/twillnet/twill/internal/wire"
)

// maxRecognized bounds the addresses that one peer is known at.
const maxRecognized = 16

// KernelConfig is what the kernel engine is made with.
type KernelConfig struct {
	Self model.NodeID
	Key  wire.PrivateKey
	// Underlay's main port must be from udp.ListenBehind.
	Underlay *Underlay
	// Repaired is told what other software had changed, by a kind of hostnet's.
	Repaired func(kind, what string)
	// Report takes the outcome of each change to the kernel.
	Report func(error)
}

// Kernel is the Engine that programs the kernel's WireGuard. The kernel serves a
// plain route alone. Any other peer's endpoint is a loopback address, at which this
// process passes its messages on.
//
// The methods only say what is wanted. One goroutine, the driver, makes it so.
type Kernel struct {
	core
	driver   *driver
	proxy    *udp.Conn
	injector *udp.Injector
	device   atomic.Uint64
	// inherited is nil if the link is new.
	inherited map[model.Key]netip.AddrPort
	changed   chan struct{}
	strays    strays

	mu sync.RWMutex
	// peers is nil until SetPeers. Until then the kernel keeps those that it has.
	peers      map[model.NodeID]*kernelPeer
	byPrefix   *bart.Table[*kernelPeer]
	byProxy    map[netip.Addr]*kernelPeer
	byRemote   map[netip.AddrPort]*kernelPeer
	lastProxy  netip.Addr
	dirty      map[*kernelPeer]struct{}
	membership uint64
}

// NewKernel takes over the link that an earlier run left, or makes one. The caller must Run the result.
func NewKernel(config KernelConfig) (_ *Kernel, err error) {
	e := &Kernel{
		core: newCore(config.Self, config.Underlay), changed: make(chan struct{}, 1), byPrefix: new(bart.Table[*kernelPeer]),
		byProxy: map[netip.Addr]*kernelPeer{}, byRemote: map[netip.AddrPort]*kernelPeer{}, dirty: map[*kernelPeer]struct{}{},
	}
	if e.injector, err = udp.NewInjector(); err != nil {
		return nil, err
	}
	if e.proxy, err = udp.Listen(0, model.BypassMark); err == nil {
		if e.driver, err = newDriver(e, config); err == nil {
			return e, nil
		}
		_ = e.proxy.Close()
	}
	e.injector.Close()
	return nil, fmt.Errorf("start the kernel's WireGuard: %w (--engine userspace does without it)", err)
}

// CheckKernel reports why the kernel engine cannot run here. It changes nothing.
func CheckKernel() error {
	if !hostnet.HasWireGuard() {
		return errors.New("this kernel has no WireGuard: install or load it ('modprobe wireguard'), or use --engine userspace")
	}
	injector, err := udp.NewInjector()
	if err != nil {
		return fmt.Errorf("the kernel engine needs CAP_NET_RAW (%w): grant it, or use --engine userspace", err)
	}
	injector.Close()
	return nil
}

// Name is part of Engine.
func (*Kernel) Name() string { return string(model.EngineKernel) }

// Device is part of Engine.
func (e *Kernel) Device() model.DeviceID { return model.DeviceID(e.device.Load()) }

// Inherited is part of Engine.
func (e *Kernel) Inherited(key model.Key) (netip.AddrPort, bool) {
	endpoint, found := e.inherited[key]
	return endpoint, found
}

// Run is part of Engine. It leaves the link and its peers as they are.
func (e *Kernel) Run(ctx context.Context) error {
	var carriers sync.WaitGroup
	for _, carry := range []func(){e.carryOut, e.carryIn, e.carryInbox} {
		carriers.Go(carry)
	}
	e.driver.run(ctx)
	e.underlay.Close()
	_ = e.proxy.Close()
	carriers.Wait()
	e.injector.Close()
	return nil
}

func (e *Kernel) peer(id model.NodeID) *kernelPeer {
	e.mu.RLock()
	defer e.mu.RUnlock()
	return e.peers[id]
}

// touch has the driver look at a peer.
func (e *Kernel) touch(p *kernelPeer) {
	e.mu.Lock()
	e.dirty[p] = struct{}{}
	e.mu.Unlock()
	wake.Nudge(e.changed)
}

// SetPeers is part of Engine.
func (e *Kernel) SetPeers(configs []Peer) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	peers, byPrefix := make(map[model.NodeID]*kernelPeer, len(configs)), new(bart.Table[*kernelPeer])
	for _, config := range configs {
		p := e.peers[config.ID]
		if p == nil || p.key != config.Key {
			p = e.newPeer(config)
		}
		p.config.Store(&config)
		peers[p.id] = p
		for _, prefix := range config.Prefixes {
			byPrefix.Insert(prefix, p)
		}
	}
	for id, p := range e.peers {
		if peers[id] != p {
			delete(e.byProxy, p.proxy)
			e.forgetRemotes(p, 0)
			p.setRoute(model.Route{}, 0)
		}
	}
	e.peers, e.byPrefix = peers, byPrefix
	e.membership++
	wake.Nudge(e.changed)
	return nil
}

func (e *Kernel) newPeer(config Peer) *kernelPeer {
	for e.lastProxy = e.lastProxy.Next(); !proxyRange.Contains(e.lastProxy) || e.byProxy[e.lastProxy] != nil; {
		if e.lastProxy = e.lastProxy.Next(); !proxyRange.Contains(e.lastProxy) {
			e.lastProxy = proxyRange.Addr().Next()
		}
	}
	p := &kernelPeer{courier: courier{core: &e.core, id: config.ID}, engine: e, key: config.Key, proxy: e.lastProxy}
	p.again = p.resendInitiation
	if endpoint := e.inherited[p.key]; endpoint.IsValid() && e.peers == nil {
		p.direct.Store(&model.Path{Remote: endpoint})
	}
	e.byProxy[p.proxy] = p
	return p
}

// Recognize is part of Engine.
func (e *Kernel) Recognize(id model.NodeID, remote netip.AddrPort) {
	e.mu.Lock()
	p := e.peers[id]
	news := p != nil && e.byRemote[remote] != p
	if news {
		e.forgetRemotes(p, maxRecognized-1)
		e.byRemote[remote], p.remotes = p, append(p.remotes, remote)
	}
	e.mu.Unlock()
	if news {
		d := delivery{engine: e}
		for _, message := range e.strays.take(remote) {
			d.addFor(p, message)
		}
		d.flush()
	}
}

// forgetRemotes keeps the newest few.
func (e *Kernel) forgetRemotes(p *kernelPeer, keep int) {
	old := max(0, len(p.remotes)-keep)
	for _, remote := range p.remotes[:old] {
		if e.byRemote[remote] == p {
			delete(e.byRemote, remote)
		}
	}
	p.remotes = slices.Delete(p.remotes, 0, old)
}

// SetRoute is part of Engine.
func (e *Kernel) SetRoute(id model.NodeID, route model.Route, delay time.Duration) {
	if p := e.peer(id); p != nil {
		p.setRoute(route, delay)
		p.reconsider()
		if route.Primary.IsDirect() {
			e.Recognize(id, route.Primary.Remote)
		}
	}
}

// LastNested is part of Engine.
func (e *Kernel) LastNested(id model.NodeID) time.Time {
	if p := e.peer(id); p != nil {
		return hostnet.LastNested(p.config.Load().Addresses)
	}
	return time.Time{}
}

// Meet is part of Engine. The kernel has every peer all the time.
func (*Kernel) Meet(model.NodeID) {}

// Handshake is part of Engine.
func (e *Kernel) Handshake(id model.NodeID) {
	if p := e.peer(id); p != nil {
		p.voidSession()
		p.greet.Store(true)
		e.touch(p)
	}
}

// Stalled is part of Engine.
func (e *Kernel) Stalled(id model.NodeID) bool {
	p := e.peer(id)
	return p != nil && p.restarts.Load() >= stalledAfterRestarts
}

// Reset is part of Engine.
func (e *Kernel) Reset(id model.NodeID) {
	if p := e.peer(id); p != nil {
		p.voidSession()
		e.touch(p)
	}
}
