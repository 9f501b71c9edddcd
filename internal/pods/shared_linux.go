package pods

import (
	"net/netip"

	"github.com/twillnet/twill/internal/hostlocal"
	"github.com/twillnet/twill/internal/hostnet/podlink"
)

// This file shares the blocks with flannel's pods. Its functions need s.mu.

// sharing returns false for a node that has nothing of flannel's.
func (s *Service) sharing() (hostlocal.Leases, bool) {
	if s.network.SharedIn == "" {
		return hostlocal.Leases{}, false
	}
	return hostlocal.Open(s.network.SharedIn, s.network.Blocks), true
}

// claimer returns a function that takes an address away from flannel, if that has not given it out.
func (s *Service) claimer() func(netip.Addr) (bool, error) {
	if leases, shared := s.sharing(); shared {
		return leases.Claim
	}
	return func(netip.Addr) (bool, error) { return true, nil }
}

// announce tells flannel which addresses are in use, and lets its pods find them.
func (s *Service) announce() error {
	leases, shared := s.sharing()
	if !shared {
		return nil
	}
	return summarize([]error{leases.Keep(s.leases.taken), podlink.AnswerOnBridge(s.leases.taken)})
}
