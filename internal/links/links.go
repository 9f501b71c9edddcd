// Package links decides which of a host's addresses are offered to peers, and how
// fit each way out of the host is. It does no I/O, and it never picks one link for
// everything: probes decide for each pair.
package links

import (
	"cmp"
	"net/netip"
	"regexp"
	"slices"

	"github.com/twillnet/twill/internal/model"
)

// Link is one of the host's network interfaces, other than twill's own.
type Link struct {
	Name  string
	Kind  Kind
	Up    bool
	MTU   int
	Mbps  int
	Addrs []Address
}

// Kind is what sort of link one is.
type Kind uint8

// The kinds of link.
const (
	Physical Kind = iota
	VPN
	// Holder only holds addresses, as loopback does. Packets leave by other links.
	Holder
)

// Address is an address of a link, with the length of its network.
type Address struct {
	netip.Prefix
	// Ready says that it may be sent from.
	Ready bool
}

// Route is the kernel's way to some address.
type Route struct {
	Source netip.Addr
	Link   string
	// Gateway is zero if the address is on the link.
	Gateway netip.Addr
}

// Router looks up a route. It chooses the source if that is zero.
type Router func(source, remote netip.Addr) (Route, bool)

// plumbing matches the links of container runtimes, other pod networks and
// kube-proxy. They lead to no other node, and often have the same address on all.
var plumbing = regexp.MustCompile(`^(docker|podman|cni\d|cni-|flannel|cali|cilium|weave|kube-|nodelocaldns|vxlan(-v6)?\.calico$|tunl0$|br-[0-9a-f]{12}$)`)

// Choice is the host's links, as the overrides leave them.
type Choice struct {
	links     []Link
	overrides Overrides
	route     Router
	// chosen is nil unless an override chooses addresses.
	chosen map[netip.Addr]bool
}

// Choose applies overrides to links. It also returns an error if one that chooses
// matches nothing; the Choice then has whatever the others match.
func Choose(links []Link, overrides Overrides, route Router) (*Choice, error) {
	c := &Choice{links: links, overrides: overrides, route: route}
	return c, c.choose()
}

// Links returns what the choice was made from.
func (c *Choice) Links() []Link { return c.links }

func (c *Choice) link(name string) (Link, bool) {
	if i := slices.IndexFunc(c.links, func(l Link) bool { return l.Name == name }); i >= 0 {
		return c.links[i], true
	}
	return Link{}, false
}

// grade rates an address of the host, on a link.
func (c *Choice) grade(l Link, addr netip.Addr) model.Grade {
	switch {
	case c.overrides.excludes(l, addr):
		return model.GradeBarred
	case c.chosen[addr]:
		return model.GradeBest
	case plumbing.MatchString(l.Name):
		return model.GradeBarred
	case c.chosen != nil:
		return model.GradeUnchosen
	case l.Kind == VPN:
		return model.GradeVPN
	}
	return model.GradeBest
}

// Offer is an address that peers are told of.
type Offer struct {
	Addr netip.Addr
	Link Link
}

// Offers lists the addresses for peers to try. The most promising come first, since
// only so many fit.
func (c *Choice) Offers() (offers []Offer) {
	for _, l := range c.links {
		for _, a := range l.Addrs {
			if l.Up && a.Ready && c.grade(l, a.Addr()) <= model.GradeVPN {
				offers = append(offers, Offer{Addr: a.Addr(), Link: l})
			}
		}
	}
	// Each link's first address of a family goes before any link's second.
	type key struct {
		link string
		is4  bool
	}
	seen, place := map[key]int{}, map[netip.Addr]int{}
	for _, o := range offers {
		k := key{o.Link.Name, o.Addr.Is4()}
		place[o.Addr] = seen[k]
		seen[k]++
	}
	slices.SortStableFunc(offers, func(a, b Offer) int {
		return cmp.Or(cmp.Compare(place[a.Addr], place[b.Addr]), cmp.Compare(a.Link.Kind, b.Link.Kind), cmp.Compare(b.Link.Mbps, a.Link.Mbps))
	})
	return offers
}

// Addresses lists every address that the host can send from, offered or not.
func (c *Choice) Addresses() (addrs []netip.Addr) {
	for _, l := range c.links {
		for _, a := range l.Addrs {
			if a.Ready && (l.Up || plumbing.MatchString(l.Name)) { // an idle Docker bridge has no carrier
				addrs = append(addrs, a.Addr())
			}
		}
	}
	return addrs
}

// Egress says how packets to remote leave. It chooses the source if that is zero.
func (c *Choice) Egress(source, remote netip.Addr) (model.Egress, bool) {
	if !source.IsValid() && c.chosen != nil {
		for _, o := range c.Offers() {
			if o.Addr.Is4() != remote.Is4() {
				continue
			}
			if e, ok := c.Egress(o.Addr, remote); ok && e.Grade == model.GradeBest {
				return e, true
			}
		}
	}
	route, ok := c.route(source, remote)
	l, known := c.link(route.Link)
	if !ok || !known {
		return model.Egress{}, false
	}
	e := model.Egress{Source: cmp.Or(source, route.Source), Link: l.Name, MTU: l.MTU, OnLink: !route.Gateway.IsValid(), Mbps: l.Mbps}
	e.Grade = c.grade(l, e.Source)
	if home, _ := c.holderOf(e.Source); home.Name != l.Name {
		// The source is another link's, which answers may well come back by.
		e.Grade = max(e.Grade, c.grade(home, e.Source))
		if c.chosen != nil && home.Kind != Holder {
			e.Grade = max(e.Grade, model.GradeUnchosen)
		}
	}
	// A choice of links must not cut a node off from its peers across the internet.
	if e.Grade == model.GradeUnchosen && !model.IsPublic(remote) || model.Covers(c.overrides.ExcludeRanges, remote) {
		e.Grade = model.GradeBarred
	}
	return e, true
}

func (c *Choice) holderOf(addr netip.Addr) (Link, bool) {
	for _, l := range c.links {
		if slices.ContainsFunc(l.Addrs, func(a Address) bool { return a.Addr() == addr }) {
			return l, true
		}
	}
	return Link{}, false
}

// Networks lists those of every link, up or not.
func Networks(links []Link) (networks []model.Network) {
	for _, l := range links {
		for _, a := range l.Addrs {
			networks = append(networks, model.Network{Link: l.Name, Prefix: a.Masked()})
		}
	}
	return networks
}
