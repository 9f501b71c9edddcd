package survey

import (
	"net/netip"
	"slices"

	"github.com/twillnet/twill/internal/k3s"
	"github.com/twillnet/twill/internal/model"
)

// k3sRanges returns those that the servers were given, or took by default.
func k3sRanges(nodes []*node) (pods, services []Range) {
	for _, n := range nodes {
		if !n.k3s.IsServer() {
			continue
		}
		podPrefixes, servicePrefixes := model.ParsePrefixes(n.k3s.Args.Values("--cluster-cidr")...), model.ParsePrefixes(n.k3s.Args.Values("--service-cidr")...)
		if len(podPrefixes) == 0 && slices.ContainsFunc(n.PodCIDRs, k3s.DefaultPods.Overlaps) {
			podPrefixes = []netip.Prefix{k3s.DefaultPods}
		}
		if len(servicePrefixes) == 0 {
			servicePrefixes = []netip.Prefix{k3s.DefaultServices}
		}
		for _, prefix := range podPrefixes {
			if n.network == byFlannel { // another network may ignore the flag
				pods = append(pods, Range{Name: n.k3s.Program + "'s --cluster-cidr", Prefix: prefix})
			}
		}
		for _, prefix := range servicePrefixes {
			services = append(services, Range{Name: n.k3s.Program + "'s --service-cidr", Prefix: prefix})
		}
		break // servers whose ranges differ cannot join each other
	}
	return pods, services
}
