package pods

import (
	"errors"
	"maps"
	"net/netip"
	"slices"

	"github.com/twillnet/twill/internal/hostnet/podlink"
	"github.com/twillnet/twill/internal/model"
)

// Sync reclaims leaked leases, and puts the pods' host links and routes right. It
// returns the names of those that other software had changed.
func (s *Service) Sync() (repaired []string, err error) {
	s.watchMu.Lock()
	defer s.watchMu.Unlock()
	s.watch.Reset()
	// Taken before the survey, so that pods being added meanwhile are left to their ADD.
	s.mu.Lock()
	leases, network, intact := s.leases.list(), s.network, maps.Clone(s.leases.intact)
	s.mu.Unlock()
	routes, err := s.survey()
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	errs := []error{s.announce()}
	s.mu.Unlock()
	if network.ready() != nil || len(leases) == 0 {
		return nil, summarize(append(errs, s.save()))
	}
	host, err := podlink.Inspect(routes)
	if err != nil {
		return nil, err
	}
	for _, l := range leases {
		changed, err := host.Restore(l.Link, network.describe(l))
		if errs = append(errs, err); err != nil {
			continue
		}
		if changed && intact[l.Link.Name] {
			repaired = append(repaired, l.Link.Name)
		}
		s.markIntact(l)
		s.watch.Add(l.Link, network.describe(l))
	}
	return repaired, summarize(append(errs, s.save()))
}

// Unsettled reports whether Sync has work that the kernel would not announce. It is cheap.
func (s *Service) Unsettled() bool {
	s.watchMu.Lock()
	defer s.watchMu.Unlock()
	return s.watch.Changed()
}

func (s *Service) markIntact(l lease) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.leases.byLink[l.Link.Name].Link == l.Link {
		s.leases.intact[l.Link.Name] = true
	}
}

// Outside returns, in order, the pods' addresses that lie in none of blocks.
func (s *Service) Outside(blocks []netip.Prefix) (addrs []netip.Addr) {
	leases, _ := s.snapshot()
	for _, l := range leases {
		addrs = append(addrs, l.Addrs...)
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.DeleteFunc(addrs, func(addr netip.Addr) bool { return model.Covers(blocks, addr) })
}

// survey brings the leases into line with the host's links, and returns the
// routes to pods that it saw.
func (s *Service) survey() (map[netip.Addr]podlink.Route, error) {
	s.syncMu.Lock()
	defer s.syncMu.Unlock()
	leases, _ := s.snapshot()
	routes, err := podlink.Routes()
	if err != nil {
		return nil, err
	}
	for _, l := range leases {
		// A route proves that its link exists. Its absence proves nothing.
		if l.routedBy(routes) {
			continue
		}
		ended, err := s.reclaim(l.Link.Name)
		if err != nil {
			return nil, err
		}
		if ended {
			s.log.Info("reclaimed the addresses of a pod that is gone", l.logAttrs()...)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for addr, route := range routes {
		if err := s.adoptLocked(addr, route); err != nil {
			return nil, err
		}
	}
	if !s.surveyed {
		s.surveyed = true
		s.noteChange()
	}
	return routes, nil
}

// adoptLocked leases a routed address to its link, if the lease file has forgotten it.
func (s *Service) adoptLocked(addr netip.Addr, route podlink.Route) error {
	if s.leases.taken[addr] {
		return nil
	}
	link, err := podlink.FindIndex(route.LinkIndex)
	if errors.Is(err, podlink.ErrGone) {
		return nil
	}
	if err != nil {
		return err
	}
	l := s.leases.byLink[link.Name]
	if l.Link.Index != link.Index {
		l = lease{Link: link}
	}
	l.Addrs = append(slices.Clone(l.Addrs), addr)
	slices.SortFunc(l.Addrs, netip.Addr.Compare)
	s.leases.put(l)
	s.log.Warn("recovered a running pod's address that the lease file lacked", "address", addr, "link", link.Name)
	return nil
}
