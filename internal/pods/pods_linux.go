// Package pods is the agent's side of the CNI plugin: it leases addresses to
// pods and routes them.
//
// The plugin creates a pod's veth before it asks for a lease, and removes it
// before it gives the lease back. So a lease is live exactly while its host
// link exists, and a leaked one can be reclaimed at once, with no grace period.
package pods

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"path/filepath"
	"slices"
	"sync"

	"github.com/twillnet/twill/internal/hostnet/podlink"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/podapi"
)

// Network is what new pods are configured from.
type Network struct {
	// Blocks give addresses to new pods, the first of a family for as long as it has any. Pods in
	// other blocks keep theirs.
	Blocks []netip.Prefix
	// Revision is that of Blocks.
	Revision model.Revision
	// Gateways are the node's mesh addresses, one for each family in Blocks.
	// They must already be assigned on the host.
	Gateways []netip.Addr
	MTU      int
	// SharedIn is host-local's folder while flannel has addresses in Blocks too, and otherwise empty.
	SharedIn string
}

// gateway returns the mesh address of addr's family, or the zero address.
func (n Network) gateway(addr netip.Addr) netip.Addr {
	for _, g := range n.Gateways {
		if g.Is4() == addr.Is4() {
			return g
		}
	}
	return netip.Addr{}
}

func (n Network) withGateways(addrs []netip.Addr) []podapi.Address {
	out := make([]podapi.Address, len(addrs))
	for i, addr := range addrs {
		out[i] = podapi.Address{IP: addr, Gateway: n.gateway(addr)}
	}
	return out
}

func (n Network) describe(l lease) podapi.Lease {
	return podapi.Lease{Addresses: n.withGateways(l.Addrs), MTU: l.MTU}
}

func (n Network) ready() error {
	if len(n.Gateways) == 0 {
		return podapi.Refuse(podapi.NotReady, "this node has no pod addresses yet: the twill agent must first reach a server; see `twill status`")
	}
	for _, block := range n.Blocks {
		if !n.gateway(block.Addr()).IsValid() {
			return podapi.Refuse(podapi.NotReady, "this node has no mesh address for its block %s yet: see `twill status`", block)
		}
	}
	return nil
}

// Service holds a node's leases. Its methods may be called concurrently.
type Service struct {
	// Guard may be set before the first call.
	Guard Guard

	log  *slog.Logger
	path string

	// watchMu admits one Sync at a time. It is taken first.
	watchMu sync.Mutex
	watch   podlink.Watch

	// syncMu admits one survey at a time. It is taken next.
	syncMu sync.Mutex

	// saveMu admits one writer of the lease file. It is taken before mu.
	saveMu sync.Mutex
	saved  uint64 // the revision of leases that is on disk

	// mu is held from looking a link up until its lease is changed, so that no
	// decision rests on a link that has since been made again and leased.
	mu      sync.Mutex
	network Network
	leases  *ledger
	// surveyed says that the leases have been compared with the host. Before
	// that, an address that looks free may be in use.
	surveyed bool
	// waiting counts the pods that have found no address, and widened is closed when there may be one.
	waiting int
	widened chan struct{}

	changed chan struct{}
}

// Open loads the leases in stateDir. It changes nothing on the host or on disk.
func Open(stateDir string, log *slog.Logger) (*Service, error) {
	path := filepath.Join(stateDir, fileName)
	leases, err := load(path)
	if err != nil {
		return nil, err
	}
	return &Service{Guard: noGuard{}, log: log, path: path, leases: leases, widened: make(chan struct{}), changed: make(chan struct{}, 1)}, nil
}

// SetNetwork applies to pods that start from now on. Until the first call, the
// plugin is told to try again.
func (s *Service) SetNetwork(n Network) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.Equal(s.network.Gateways, n.Gateways) {
		clear(s.leases.intact) // twill itself is about to change the routes
	}
	if n.Revision != s.network.Revision || s.network.MTU == 0 || len(n.Blocks) > len(s.network.Blocks) {
		close(s.widened)
		s.widened = make(chan struct{})
		s.noteChange()
	}
	s.network = Network{Blocks: slices.Clone(n.Blocks), Revision: n.Revision, Gateways: slices.Clone(n.Gateways), MTU: max(n.MTU, model.MinMTU), SharedIn: n.SharedIn}
}

// Count returns the number of leases.
func (s *Service) Count() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.leases.byLink)
}

// status returns nil if leases can be granted.
func (s *Service) status() error {
	s.mu.Lock()
	err, surveyed := s.network.ready(), s.surveyed
	s.mu.Unlock()
	if err != nil || surveyed {
		return err
	}
	if _, err := s.survey(); err != nil {
		return podapi.Refuse(podapi.NotReady, "the twill agent cannot tell which pod addresses are in use (%v): see its log", err)
	}
	return nil
}

// grant leases addresses, makes that durable and routes them. If it fails
// part-way, the plugin removes the veth, and that ends the lease.
func (s *Service) grant(req podapi.Request) (podapi.Lease, error) {
	if err := s.status(); err != nil {
		return podapi.Lease{}, err
	}
	guarded, err := s.Guard.Expect(req.Pod)
	if err != nil {
		return podapi.Lease{}, err
	}
	l, network, err := s.reserve(req, guarded)
	if refusal := new(podapi.Error); errors.As(err, &refusal) && refusal.Reason == podapi.Full {
		if _, err := s.survey(); err != nil {
			return podapi.Lease{}, err
		}
		l, network, err = s.reserveOrWait(req, guarded)
	}
	if err != nil {
		return podapi.Lease{}, err
	}
	if err := s.save(); err != nil {
		return podapi.Lease{}, err
	}
	if err := s.Guard.Admit(l.tenant()); err != nil {
		return podapi.Lease{}, fmt.Errorf("%w: see `twill status`", err)
	}
	granted := network.describe(l)
	if err := podlink.Connect(l.Link, granted); err != nil {
		return podapi.Lease{}, fmt.Errorf("%w: see `twill status`", err)
	}
	s.markIntact(l)
	s.log.Debug("leased pod addresses", l.logAttrs()...)
	return granted, nil
}

// reserve records a lease in memory, and returns the network that it came from.
func (s *Service) reserve(req podapi.Request, guarded bool) (lease, Network, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.network.ready(); err != nil {
		return lease{}, Network{}, err
	}
	name := podlink.Name(req.Attachment)
	link, err := podlink.Find(name)
	if errors.Is(err, podlink.ErrGone) {
		err = fmt.Errorf("the twill agent cannot see the pod's link %s: it must run in the same network namespace as the container runtime", name)
	}
	if err != nil {
		return lease{}, Network{}, err
	}
	l := lease{Link: link, MTU: s.network.MTU, Network: req.Network, Attachment: req.Attachment, Pod: req.Pod, Ports: req.Ports, Guarded: guarded}
	if old, ok := s.leases.byLink[name]; ok && old.Link == link {
		l.Addrs = old.Addrs // The plugin lost our first answer.
	} else {
		s.release(name) // Any lease of this name was for an earlier veth.
		if l.Addrs, err = s.leases.pick(s.network, func(a netip.Addr) bool { return s.Guard.Withholds(a, req.Pod) }, s.claimer()); err != nil {
			return lease{}, Network{}, err
		}
	}
	for _, addr := range l.Addrs {
		l.Gateways = append(l.Gateways, s.network.gateway(addr))
	}
	s.leases.put(l)
	s.noteChange()
	if s.network.SharedIn != "" {
		err = podlink.AnswerOnBridge(s.leases.taken)
	}
	return l, s.network, err
}

// reclaim ends the lease of the link called name, if that link is gone. It
// does not wait for the disk: after a crash the lease would be reclaimed again.
func (s *Service) reclaim(name string) (ended bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	l, ok := s.leases.byLink[name]
	if !ok {
		return false, nil
	}
	if _, err := podlink.Find(name); !errors.Is(err, podlink.ErrGone) {
		return false, err
	}
	if _, err := l.Link.Locate(); !errors.Is(err, podlink.ErrGone) {
		return false, err // it has only been renamed
	}
	s.release(name)
	s.noteChange()
	return true, nil
}

func (s *Service) release(name string) {
	if l, ok := s.leases.byLink[name]; ok {
		s.leases.remove(name)
		s.Guard.Released(l.tenant())
	}
}

// check returns an attachment's lease, if the host routes it.
func (s *Service) check(a podapi.Attachment) (podapi.Lease, error) {
	if err := s.status(); err != nil {
		return podapi.Lease{}, err
	}
	s.mu.Lock()
	l, ok := s.leases.byLink[podlink.Name(a)]
	network := s.network
	s.mu.Unlock()
	if !ok {
		return podapi.Lease{}, podapi.Refuse(podapi.Unknown, "container %s has no lease for %s: recreate the pod", a.ContainerID, a.IfName)
	}
	routes, err := podlink.Routes()
	if err != nil {
		return podapi.Lease{}, err
	}
	if !l.routedBy(routes) {
		return podapi.Lease{}, podapi.Refuse(podapi.NotReady, "the host has lost its route to %v: the twill agent restores it within seconds, or logs why not", l.Addrs)
	}
	if len(l.Gateways) > 0 {
		network.Gateways = l.Gateways // the mesh address may have moved since, which the pod does not notice
	}
	return podapi.Lease{Addresses: network.withGateways(l.Addrs), MTU: network.MTU}, nil
}

// collect removes the veths and leases of a CNI network, except those in keep.
func (s *Service) collect(network string, keep []podapi.Attachment) error {
	valid := make(map[podapi.Attachment]bool, len(keep))
	for _, a := range keep {
		valid[a] = true
	}
	leases, _ := s.snapshot()
	var errs []error
	for _, l := range leases {
		if l.Network != network || valid[l.Attachment] {
			continue
		}
		s.log.Info("removing a pod that the container runtime no longer knows", l.logAttrs()...)
		err := podlink.Remove(l.Link.Name)
		if err == nil {
			_, err = s.reclaim(l.Link.Name)
		}
		errs = append(errs, err)
	}
	return summarize(errs)
}

func (s *Service) snapshot() ([]lease, Network) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.leases.list(), s.network
}

// summarize keeps the failures of many pods, which mostly share a cause, to one line.
func summarize(errs []error) error {
	errs = slices.DeleteFunc(errs, func(err error) bool { return err == nil })
	switch len(errs) {
	case 0:
		return nil
	case 1:
		return errs[0]
	}
	return fmt.Errorf("%w (and %d more failures)", errs[0], len(errs)-1)
}
