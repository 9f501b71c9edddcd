package server

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/twillnet/twill/internal/hostnet"
	"github.com/twillnet/twill/internal/ipam"
	"github.com/twillnet/twill/internal/kube/kubeapi"
	"github.com/twillnet/twill/internal/links"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/registry"
)

// The default ranges are those of k3s and RKE2.
const (
	DefaultPodRange     = "10.42.0.0/16"
	DefaultServiceRange = "10.43.0.0/16"
)

// chooseLayout weighs the flags against what is stored, and both against what Kubernetes
// tells. stored is nil for a new cluster.
func (s *Server) chooseLayout(stored *registry.Layout, found kubeapi.Ranges) (registry.Layout, error) {
	layout := registry.Layout{Services: []netip.Prefix{netip.MustParsePrefix(DefaultServiceRange)}}
	if stored != nil {
		layout = *stored
	}
	if len(s.config.ServiceRanges) > 0 {
		if err := ipam.CheckFamilies(s.config.ServiceRanges); err != nil {
			return layout, fmt.Errorf("--service-cidr: %w", err)
		}
		layout.Services = s.config.ServiceRanges
	} else if told := (registry.Layout{Services: found.Services.Prefixes}); len(told.Services) > 0 && ipam.CheckOverlap(layout.View().Pods, told.ReservedForServices()) == nil {
		layout.Services = told.Services // one that has been added over the pods must not keep the server down
	}

	pods := s.config.PodRanges
	if len(pods) == 0 && stored == nil {
		// Where Kubernetes allocates from a range that nothing names, its blocks are all that is known.
		if pods = found.Pods.Prefixes; len(pods) == 0 && len(found.PodCIDRs) == 0 {
			pods = []netip.Prefix{netip.MustParsePrefix(DefaultPodRange)}
		}
	}
	wanted := ipam.Range{Name: ipam.DefaultRangeName}
	if len(pods) > 0 {
		var err error
		if wanted, err = ipam.NewRange(ipam.DefaultRangeName, pods); err != nil {
			return layout, fmt.Errorf("--cluster-cidr: %w", err)
		}
	}
	switch i := layout.Find(wanted.Name); {
	case stored == nil:
		wanted.Created = time.Now()
		layout.Ranges = []ipam.Range{wanted}
	case len(pods) == 0 || i < 0: // it may have been deleted
	case len(layout.Ranges[i].Pools) == 0: // until now only Kubernetes knew it
		layout.Ranges = slices.Clone(layout.Ranges)
		if _, err := ipam.Accept(slices.Delete(slices.Clone(layout.Ranges), i, i+1), wanted, nil); err != nil {
			return layout, fmt.Errorf("--cluster-cidr: %w", err)
		}
		layout.Ranges[i].Pools = wanted.Pools
	case !slices.Equal(ipam.RangePrefixes(wanted), ipam.RangePrefixes(layout.Ranges[i])):
		return layout, fmt.Errorf("the cluster was founded with the pod range %s, which cannot be changed: give that as --cluster-cidr or leave the flag out, and add a ClusterCIDR",
			commaList(ipam.RangePrefixes(layout.Ranges[i])))
	}

	if err := ipam.CheckOverlap(layout.View().Pods, layout.ReservedForServices()); err != nil {
		return layout, fmt.Errorf("%w: give --cluster-cidr and --service-cidr ranges that lie apart", err)
	}
	if stored != nil {
		return layout, nil // a network that appears later must not keep the server down
	}
	networks, err := ownNetworks()
	if err != nil {
		return layout, err
	}
	if err := ipam.CheckOverlap(layout.View().Pods, hostNetworks(withoutFlannel(networks))); err != nil {
		return layout, fmt.Errorf("%w: choose another range with --cluster-cidr", err)
	}
	if err := ipam.CheckOverlap(layout.View().Pods, hostNetworks(networks)); err != nil && !s.config.FromFlannel {
		return layout, fmt.Errorf("%w, which is flannel's: to replace a flannel that runs, start with 'twill migrate plan'; otherwise delete that link, or choose another range with --cluster-cidr", err)
	}
	return layout, nil
}

// addressesInUse returns what a new range must stay out of, and no member's own links show: a
// server's address beyond a NAT, and what Kubernetes tells of Nodes, whether they have joined or not.
func (s *Server) addressesInUse() (reserved []ipam.Reserved) {
	add := func(addr netip.Addr, what string) {
		reserved = append(reserved, ipam.Reserved{Prefix: netip.PrefixFrom(addr, addr.BitLen()), What: what})
	}
	for _, host := range s.config.Advertise {
		if addr, err := netip.ParseAddr(string(host)); err == nil {
			add(addr, "the servers' advertised address")
		}
	}
	if s.follower == nil {
		return reserved
	}
	nodes, _ := s.follower.nodes()
	for _, name := range slices.Sorted(maps.Keys(nodes)) {
		node := nodes[name]
		for _, addr := range slices.Concat(node.Internal, node.External) {
			add(addr, "an address of the Node "+string(name))
		}
		if !s.config.InCluster {
			continue // twill then ignores spec.podCIDRs
		}
		for _, prefix := range node.PodCIDRs {
			reserved = append(reserved, ipam.Reserved{Prefix: prefix, What: "the spec.podCIDRs of the Node " + string(name)})
		}
	}
	return reserved
}

func ownNetworks() ([]model.Network, error) {
	hostLinks, err := hostnet.Links()
	return links.Networks(hostLinks), err
}

func hostNetworks(networks []model.Network) (reserved []ipam.Reserved) {
	for _, n := range networks {
		reserved = append(reserved, ipam.Reserved{Prefix: n.Prefix, What: fmt.Sprintf("this host's network on %.32q", n.Link)})
	}
	return reserved
}

func commaList(prefixes []netip.Prefix) string {
	texts := make([]string, len(prefixes))
	for i, p := range prefixes {
		texts[i] = p.String()
	}
	return strings.Join(texts, ",")
}
