package survey

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/twillnet/twill/internal/model"
)

// This file works out which nodes are on different networks. Nodes record no routes, so it
// joins those that may be together, and parts them only on a sign that the internet lies between.

// vicinity guesses, on the wide side, at the network of a private address.
func vicinity(addr netip.Addr) netip.Prefix {
	bits := 16
	switch {
	case addr.Is6():
		bits = 48
	case addr.As4()[0] == 192:
		bits = 24
	}
	return netip.PrefixFrom(addr, bits).Masked()
}

func (t *tunnel) vicinity() netip.Prefix {
	if guess := vicinity(t.addr); !t.subnet.IsValid() || t.subnet.Bits() > guess.Bits() {
		return guess
	}
	return t.subnet
}

// plan returns the private range that an address is from. One organisation's networks mostly share one.
func plan(addr netip.Addr) netip.Prefix {
	if addr.Is6() {
		return vicinity(addr)
	}
	return netip.PrefixFrom(addr, 8).Masked()
}

// site is a group of nodes that may reach each other's private addresses.
type site struct {
	nodes []*node
	cloud string
	// networks are the vicinities of its private addresses.
	networks []netip.Prefix
	// public is one of its addresses that are, if it has any.
	public netip.Addr
	// sign says how it was set up to cross the internet, if it was.
	sign      string
	wireguard bool
	// private and open say that a node advertises a private, or a public, address of a family.
	private, open map[*family]bool
}

// networks returns the vicinities of its private addresses. A VPN's say nothing of where it is.
func (n *node) networks() (networks []netip.Prefix) {
	addrs := n.own()
	for _, t := range n.tunnels {
		addrs = append(addrs, t.addr)
		if !model.IsPublic(t.addr) && !t.onVPN() {
			networks = append(networks, t.vicinity())
		}
	}
	for _, addr := range addrs {
		if !model.IsPublic(addr) && !n.onVPN(addr) {
			networks = append(networks, vicinity(addr))
		}
	}
	return networks
}

// sitesOf joins the nodes that share a cloud or a private network.
func sitesOf(nodes []*node) (sites []*site) {
	type mark struct {
		cloud   string
		network netip.Prefix
	}
	clouds := map[string]bool{"": true}
	leaders := make([]int, len(nodes))
	for i, n := range nodes {
		leaders[i], clouds[n.cloud()] = i, true
	}
	leader := func(i int) int {
		for ; leaders[i] != i; i = leaders[i] {
			leaders[i] = leaders[leaders[i]]
		}
		return i
	}
	first := map[mark]int{}
	join := func(i int, m mark) {
		if other, seen := first[m]; seen {
			leaders[leader(i)] = leader(other)
		}
		first[m] = i
	}
	for i, n := range nodes {
		if n.cloud() != "" {
			join(i, mark{cloud: n.cloud()})
		}
		for _, network := range n.networks() {
			m := mark{network: network}
			if len(clouds) > 2 { // two clouds' networks may be numbered alike
				m.cloud = n.cloud()
			}
			join(i, m)
		}
	}
	led := map[int]*site{}
	for i, n := range nodes {
		if led[leader(i)] == nil {
			led[leader(i)] = &site{private: map[*family]bool{}, open: map[*family]bool{}}
			sites = append(sites, led[leader(i)])
		}
		led[leader(i)].add(n)
	}
	for _, s := range sites {
		slices.SortFunc(s.networks, netip.Prefix.Compare)
		s.networks = slices.Compact(s.networks)
	}
	return sites
}

func (s *site) add(n *node) {
	s.nodes, s.networks = append(s.nodes, n), append(s.networks, n.networks()...)
	s.cloud, s.wireguard = cmp.Or(s.cloud, n.cloud()), s.wireguard || n.backend == "wireguard"
	var advertised []netip.Addr
	for _, t := range n.tunnels {
		advertised = append(advertised, t.addr)
		if s.sign == "" && model.IsPublic(t.overwrite) {
			s.sign = fmt.Sprintf("%s is set to be reached at %s", n.Name, t.overwrite)
		}
	}
	if server := n.k3s.JoinedAt(); s.sign == "" && model.IsPublic(server) {
		s.sign = fmt.Sprintf("%s joined through the public address %s", n.Name, server.WithZone(""))
	}
	if len(advertised) == 0 {
		advertised = n.Internal
	}
	for _, f := range families {
		if addr, ok := f.first(advertised); ok {
			s.open[f], s.private[f] = s.open[f] || model.IsPublic(addr), s.private[f] || !model.IsPublic(addr)
		}
	}
	// Public IPv6 addresses are found on any LAN.
	if addr, ok := ipv4.first(those(slices.Concat(advertised, n.own()), model.IsPublic)); ok && !s.public.IsValid() {
		s.public = addr
	}
}

// exposed says that it advertises only public addresses.
func (s *site) exposed(f *family) bool { return s.open[f] && !s.private[f] }

// foreign says that nothing about the site suggests a route to a private address in another.
func (s *site) foreign(addr netip.Addr, home *site) bool {
	if s.cloud != "" && home.cloud != "" {
		return s.cloud != home.cloud
	}
	like := those(s.networks, func(p netip.Prefix) bool { return p.Addr().Is4() == addr.Is4() })
	return len(like) > 0 && !slices.ContainsFunc(like, plan(addr).Overlaps)
}

// cannotReach returns what shows that the site has no route to a private address in another, if anything does.
func (s *site) cannotReach(addr netip.Addr, f *family, home *site) string {
	switch {
	case s == home:
	case s.exposed(f):
		return "it advertises a public address, and has none near that one"
	case !s.foreign(addr, home):
	case s.sign != "" || home.sign != "":
		return cmp.Or(s.sign, home.sign)
	case s.public.IsValid() && home.public.IsValid() && s.public != home.public:
		return fmt.Sprintf("the two have unrelated private ranges or clouds, and the public addresses %s and %s", s.public, home.public)
	case s.wireguard && (s.public.IsValid() || home.public.IsValid()):
		return fmt.Sprintf("the two have unrelated private ranges or clouds, with WireGuard between them and the public address %s", cmp.Or(s.public, home.public))
	}
	return ""
}
