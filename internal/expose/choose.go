package expose

import (
	"cmp"
	"net/netip"
	"slices"

	api "github.com/twillnet/twill/internal/api/v1alpha1"
	"github.com/twillnet/twill/internal/model"
)

// maxAddresses bounds a way's candidates, and so its probes.
const maxAddresses = 16

// kindOf is for a canonical host that a load balancer lists.
func kindOf(host string) api.AddressKind {
	switch addr, err := netip.ParseAddr(host); {
	case err != nil:
		return api.KindBalancerName
	case !model.IsPublic(addr):
		return api.KindPrivate
	case addr.Is4():
		return api.KindPublicIPv4
	}
	return api.KindPublicIPv6
}

var kindsBestFirst = []api.AddressKind{api.KindHostname, api.KindPublicIPv4, api.KindBalancerName, api.KindPublicIPv6, api.KindPrivate}

func byKind(a, b api.Candidate) int {
	return slices.Index(kindsBestFirst, a.Kind) - slices.Index(kindsBestFirst, b.Kind)
}

// byAddress has IPv4 first.
func byAddress(a, b api.Candidate) int {
	addrA, _ := netip.ParseAddr(a.Address)
	addrB, _ := netip.ParseAddr(b.Address)
	return cmp.Or(addrA.Compare(addrB), cmp.Compare(a.Address, b.Address))
}

func byProbe(a, b api.Candidate) int {
	order := []api.ProbeResult{api.Reached, api.NotProbed, api.Unreachable, api.OtherServer}
	return slices.Index(order, a.Probe) - slices.Index(order, b.Probe)
}

// Front is a Service as clients see it.
type Front struct {
	Addresses []string
	// Ports has the port that clients dial for each of the gateway's. Tunneling's is under zero.
	Ports map[uint16]uint16
	// Problem says why it lacks something.
	Problem Problem
	// Refusal is why the last write of the shared front's ports failed.
	Refusal string
}

// Candidates lists where a way may be reached, by kind and address.
func Candidates(way api.Way, front Front) (list []api.Candidate) {
	main := way.Port(api.MainPort)
	port := front.Ports[main.GatewayPort]
	if port == 0 || len(front.Addresses) == 0 && way.Pinned == "" {
		return nil
	}
	add := func(host string, kind api.AddressKind) {
		if !IsUsable(host) || slices.ContainsFunc(list, func(c api.Candidate) bool { return c.Address == host }) {
			return
		}
		c := api.Candidate{Strategy: way.Strategy, Address: host, Port: port, Kind: kind, Probe: api.NotProbed}
		if way.Strategy == api.Tunneling && host != main.Hostname {
			c.ServerName = main.Hostname
		}
		list = append(list, c)
	}
	order := func(a, b api.Candidate) int { return cmp.Or(byKind(a, b), byAddress(a, b)) }
	add(main.Hostname, api.KindHostname)
	for _, host := range front.Addresses {
		add(Canonical(host), kindOf(Canonical(host)))
	}
	slices.SortFunc(list, order)
	list = list[:min(len(list), maxAddresses)]
	if isName(way.Pinned) {
		add(way.Pinned, api.KindHostname)
	} else {
		add(way.Pinned, kindOf(way.Pinned))
	}
	slices.SortFunc(list, order)
	return list
}

// choose returns the index of the one to publish, and tells each why. The list is not empty.
//
// A probe only breaks ties within a kind, and never unseats a public address: many clouds do not
// let their own machines reach their public addresses.
func choose(list []api.Candidate, pinned, current string) int {
	find := func(host string) int {
		return slices.IndexFunc(list, func(c api.Candidate) bool { return c.Address == host })
	}
	best := slices.MinFunc(list, func(a, b api.Candidate) int { return cmp.Or(byKind(a, b), byProbe(a, b), byAddress(a, b)) })
	winner, won, lost := find(best.Address), "it is the best of the best kind", ""
	if i := find(pinned); i >= 0 {
		winner, won, lost = i, "spec.address pins it", "spec.address pins another"
	} else if i := find(current); i >= 0 && i != winner && stays(list[i], best) {
		winner, won, lost = i, "it is in use, and stays", "the address in use stays"
	}
	for i := range list {
		switch c := &list[i]; {
		case i == winner:
			c.Why = won
		case lost != "":
			c.Why = lost
		case c.Kind != best.Kind:
			c.Why = string(best.Kind) + " comes before " + string(c.Kind)
		case c.Probe != best.Probe:
			c.Why = "the probe of " + best.Address + " went better"
		default:
			c.Why = best.Address + " is as good, and sorts first"
		}
	}
	return winner
}

// stays reports whether the address in use holds against the best.
func stays(current, best api.Candidate) bool {
	switch {
	case current.Kind == api.KindPrivate:
		return best.Kind == api.KindPrivate && (best.Probe != api.Reached || byProbe(current, best) == 0 || current.Probe == api.NotProbed)
	case best.Kind == api.KindHostname:
		return false
	}
	return current.Proved || current.Kind == best.Kind
}
