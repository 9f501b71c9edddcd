package survey

import (
	"cmp"
	"iter"
	"net/netip"
	"slices"
)

func (r Range) String() string { return r.Name + " " + r.Prefix.String() }

// ranges are those that are in use.
type ranges struct {
	// held are the nodes' own, pools are the objects that those are cut from, and whole is what flannel routes.
	held, pools, whole, services []Range
}

// rangesOf leaves out what the running network ignores: Calico's allocator has no use for
// podCIDRs, and Canal has none for IPPools.
func (s *survey) rangesOf(facts Facts) (r ranges) {
	from := func(source Source) []Range {
		return those(facts.Ranges, func(r Range) bool { return r.Source == source })
	}
	r.whole, r.services = k3sRanges(s.nodes)
	if listed := from(Services); len(listed) > 0 {
		r.services = listed
	}
	onCalico := slices.ContainsFunc(s.nodes, func(n *node) bool { return n.network == byCalico })
	if onCalico {
		r.held, r.pools = from(Blocks), from(Pools)
	}
	if _, explained := facts.Unread[Pools]; onCalico && len(r.pools) == 0 && !explained {
		s.unknown(string(Pools), nil, "none was seen, so the Nodes' podCIDRs, which Calico may ignore, stood in for them")
	}
	if _, explained := facts.Unread[Services]; len(s.nodes) > 0 && len(r.services) == 0 && !explained {
		s.unknown(string(Services), nil, "nothing that was read records them")
	}
	if len(r.held) == 0 {
		r.pools = append(r.pools, from(ClusterCIDRs)...)
		for _, n := range s.nodes {
			for _, prefix := range n.PodCIDRs {
				r.held = append(r.held, Range{Source: Nodes, Name: string(n.Name) + "'s podCIDR", Prefix: prefix, Node: n.Name})
			}
		}
	}
	return r
}

func (s *survey) checkRanges(facts Facts) {
	r := s.rangesOf(facts)
	var pools, held, services evidence
	for _, source := range []Source{Pools, ClusterCIDRs} { // with host-local addresses, a pool mirrors the ClusterCIDR
		for outer, inner := range nested(those(r.pools, func(r Range) bool { return r.Source == source })) {
			pools.add("", "%s overlaps %s", inner, outer)
		}
	}
	for outer, inner := range nested(r.held) {
		held.add(inner.Node, "%s overlaps %s", inner, outer)
		held.concerns(outer.Node)
	}
	// Kubernetes keeps Services out of --cluster-cidr by itself, so the whole may well contain them.
	for pods, service := range crossing(slices.Concat(r.pools, r.held), r.services) {
		services.add(pods.Node, "%s overlaps %s", pods, service)
	}
	const rejoin = "drain one node of each pair, delete its Node and let it register again, since a podCIDR cannot be changed. With Calico's blocks, run 'calicoctl ipam check'"
	twice := held.finding(PodRangesOverlap, "nodes hold overlapping pod ranges, so pods get the same addresses and their traffic goes to the wrong node", rejoin)
	if len(pools.lines) == 0 {
		s.report.Findings = append(s.report.Findings, twice...)
	}
	s.find(PoolsOverlap, pools, "the ranges that nodes' pod ranges are cut from overlap",
		"replace one of each pair with a range that is free: disable the IPPool or delete the ClusterCIDR, and recreate the pods or Nodes that drew on it. twill refuses a range that collides", twice...)
	s.find(PodsOverServices, services, "a pod range overlaps the Services', so a pod may get a Service's address", r.move())
	s.checkCovered(r)
}

// checkCovered finds the nodes whose own addresses are routed to pods or Services.
func (s *survey) checkCovered(r ranges) {
	var addrs []Range
	for _, n := range s.nodes {
		for _, addr := range n.own() {
			addrs = append(addrs, Range{Prefix: netip.PrefixFrom(addr, addr.BitLen()), Node: n.Name})
		}
	}
	var pods, services evidence
	for addr, within := range crossing(addrs, slices.Concat(r.pools, r.whole, r.held)) {
		// Clouds route one IPv6 prefix to a machine, for itself and its pods.
		if addr.Prefix.Addr().Is4() || within.Node != addr.Node {
			pods.add(addr.Node, "%s's address %s is in %s", addr.Node, addr.Prefix.Addr(), within)
		}
	}
	for addr, within := range crossing(addrs, r.services) {
		services.add(addr.Node, "%s's address %s is in %s", addr.Node, addr.Prefix.Addr(), within)
	}
	s.find(PodsOverNodes, pods, "a pod range covers nodes' own addresses, so traffic for their network is taken for pods'", r.move())
	s.find(ServicesOverNodes, services, "the Services' range covers nodes' own addresses, so a Service may take a machine's",
		"renumber those nodes' network, or rebuild the cluster with a free --service-cluster-ip-range (in k3s and RKE2, --service-cidr)")
}

// move says how to give pods another range.
func (r ranges) move() string {
	const twill = ". twill adds ranges to a running cluster, and refuses one that collides"
	switch {
	case slices.ContainsFunc(r.pools, func(r Range) bool { return r.Source == Pools }):
		return "add an IPPool with a free range, set disabled: true in the old one, and recreate its pods" + twill
	case len(r.pools) > 0:
		return "replace the ClusterCIDR with one whose range is free, then delete the Nodes that drew on it and let them register again" + twill
	}
	return "choose a free --cluster-cidr, and the same Network for flannel or IPPool for Calico, then delete each Node and let it register again" + twill
}

// widestFirst sorts a copy so that each range comes before those within it.
func widestFirst(ranges []Range) []Range {
	return slices.SortedFunc(slices.Values(ranges), func(a, b Range) int {
		return cmp.Or(a.Prefix.Addr().Compare(b.Prefix.Addr()), a.Prefix.Bits()-b.Prefix.Bits(), cmp.Compare(a.Name, b.Name))
	})
}

// nested yields each range that lies within another, after the widest such. Prefixes overlap in no other way.
func nested(ranges []Range) iter.Seq2[Range, Range] {
	return func(yield func(outer, inner Range) bool) {
		var outer Range
		for _, r := range widestFirst(ranges) {
			if !outer.Prefix.Overlaps(r.Prefix) {
				outer = r
			} else if !yield(outer, r) {
				return
			}
		}
	}
}

// crossing yields each of these that overlaps any of others, with one that it overlaps.
func crossing(these, others []Range) iter.Seq2[Range, Range] {
	var disjoint []Range
	for _, r := range widestFirst(others) {
		if len(disjoint) == 0 || !disjoint[len(disjoint)-1].Prefix.Overlaps(r.Prefix) {
			disjoint = append(disjoint, r)
		}
	}
	return func(yield func(this, other Range) bool) {
		for _, this := range widestFirst(these) {
			i, found := slices.BinarySearchFunc(disjoint, this.Prefix, func(r Range, p netip.Prefix) int {
				if r.Prefix.Overlaps(p) {
					return 0
				}
				return r.Prefix.Addr().Compare(p.Addr())
			})
			if found && !yield(this, disjoint[i]) {
				return
			}
		}
	}
}
