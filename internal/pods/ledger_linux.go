package pods

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/twillnet/twill/internal/hostnet/podlink"
	"github.com/twillnet/twill/internal/ipam"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/podapi"
)

// A lease ties addresses to a host link. It is replaced, never modified.
type lease struct {
	Link  podlink.Link `json:"link"`
	Addrs []netip.Addr `json:"addresses"`

	// The rest is empty in a lease that was recovered from the host's routes.
	Gateways   []netip.Addr        `json:"gateways,omitempty"`
	MTU        int                 `json:"mtu,omitempty"`
	Network    string              `json:"network,omitempty"`
	Attachment podapi.Attachment   `json:"attachment,omitzero"`
	Pod        podapi.Pod          `json:"pod,omitzero"`
	Ports      []model.PortMapping `json:"ports,omitempty"`
	// Guarded says that policies were enforced when it started.
	Guarded bool `json:"guarded,omitempty"`
}

func (l lease) routedBy(routes map[netip.Addr]podlink.Route) bool {
	return !slices.ContainsFunc(l.Addrs, func(a netip.Addr) bool { return routes[a].LinkIndex != l.Link.Index })
}

func (l lease) logAttrs() []any {
	return []any{"addresses", l.Addrs, "link", l.Link.Name, "namespace", l.Pod.Namespace, "pod", l.Pod.Name}
}

// cursor holds the address that each family handed out last.
type cursor struct {
	IPv4 netip.Addr `json:"ipv4,omitzero"`
	IPv6 netip.Addr `json:"ipv6,omitzero"`
}

// ledger is the set of leases, in memory.
type ledger struct {
	byLink map[string]lease // by the name of the host link
	taken  map[netip.Addr]bool
	// intact holds the links that have been right in this run. What is wrong with them later is damage.
	intact   map[string]bool
	last     cursor
	revision uint64 // counts changes
}

func newLedger() *ledger {
	return &ledger{byLink: make(map[string]lease), taken: make(map[netip.Addr]bool), intact: make(map[string]bool)}
}

func (g *ledger) put(l lease) {
	g.remove(l.Link.Name)
	g.byLink[l.Link.Name] = l
	for _, addr := range l.Addrs {
		g.taken[addr] = true
	}
	g.revision++
}

func (g *ledger) remove(name string) {
	l, ok := g.byLink[name]
	if !ok {
		return
	}
	for _, addr := range l.Addrs {
		delete(g.taken, addr)
	}
	delete(g.byLink, name)
	delete(g.intact, name)
	g.revision++
}

func (g *ledger) list() []lease {
	return slices.SortedFunc(maps.Values(g.byLink), func(a, b lease) int { return strings.Compare(a.Link.Name, b.Link.Name) })
}

// pick chooses one free address for each family that has blocks, IPv4 first.
// The caller must put them in a lease.
func (g *ledger) pick(n Network, withheld func(netip.Addr) bool, claim func(netip.Addr) (bool, error)) ([]netip.Addr, error) {
	resting := false
	var failure error
	taken := func(a netip.Addr) bool {
		if g.taken[a] || slices.Contains(n.Gateways, a) {
			return true
		}
		if withheld(a) {
			resting = true
			return true
		}
		claimed, err := claim(a)
		failure = err
		return !claimed && err == nil
	}
	next := g.last
	var addrs []netip.Addr
	for _, family := range []struct {
		is4  bool
		last *netip.Addr
	}{{true, &next.IPv4}, {false, &next.IPv6}} {
		blocks := slices.DeleteFunc(slices.Clone(n.Blocks), func(b netip.Prefix) bool { return b.Addr().Is4() != family.is4 })
		if len(blocks) == 0 {
			continue
		}
		// One at a time, so that the later blocks can empty and go back.
		var addr netip.Addr
		for i := 0; i < len(blocks) && !addr.IsValid(); i++ {
			addr, _ = ipam.PickPodAddr(blocks[i:i+1], *family.last, taken)
		}
		switch {
		case failure != nil:
			return nil, failure
		case !addr.IsValid() && resting:
			return nil, podapi.Refuse(podapi.Full, "NetworkPolicies may still take each free address in this node's blocks %v for a pod that has just ended: try again, or add a ClusterCIDR", blocks)
		case !addr.IsValid():
			return nil, podapi.Refuse(podapi.Full, "every pod address in this node's blocks %v is in use, and it has been given no other: add a ClusterCIDR, or remove pods from the node", blocks)
		}
		*family.last = addr
		addrs = append(addrs, addr)
	}
	if len(addrs) == 0 {
		return nil, podapi.Refuse(podapi.Full, "no pod range is open to this node: add a ClusterCIDR that matches it")
	}
	g.last = next
	return addrs, nil
}
