package migrate

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/ipam"
	"github.com/twillnet/twill/internal/model"
)

const cutOver = "Follow the ordered cut-over in docs/flannel.md, which has an outage."

// liveBackends are those whose traffic twill knows how to leave alone.
var liveBackends = []string{"vxlan", "host-gw", "wireguard"}

// checkCluster refuses one in which the two networks cannot run side by side. It returns the pod ranges.
func (r *Report) checkCluster(f Facts) []netip.Prefix {
	if d, found := f.daemon(func(d Daemon) bool { return d.Calico }); found {
		r.refuse(OtherNetwork, cutOver, "the DaemonSet %s runs %s, whose pods twill cannot take over", d, map[bool]string{true: "Canal", false: "Calico"}[d.Flannel])
		return nil
	}
	backends := map[string][]model.NodeName{}
	for _, n := range f.Nodes {
		if n.Flannel.Backend != "" {
			backends[n.Flannel.Backend] = append(backends[n.Flannel.Backend], n.Name)
		}
	}
	switch {
	case len(backends) == 0:
		r.refuse(NoFlannel, "On a cluster with no network, install with 'twill manifest' alone. For a flannel that keeps its leases in etcd: "+cutOver, "no Node has flannel's annotations")
		return nil
	case !f.flannelRuns() && len(f.at(model.StageStandby)) > 0:
		r.warn("no flannel DaemonSet or k3s server with flannel was found. Unless flanneld runs as a service, %s will lose their network at a reboot until they are switched", some(f.at(model.StageStandby)))
	}
	r.checkBackends(backends)
	if names := f.names(func(n Node) bool { return n.Windows && n.Flannel.Backend != "" }); len(names) > 0 {
		r.refuse(WindowsNodes, "Drain and delete them, and join them again after 'twill migrate finish'.", "%s run Windows, which cannot have two overlay networks", some(names))
	}
	ranges := r.podRanges(f, backends)
	r.checkBlocks(f, ranges)
	return ranges
}

func (r *Report) checkBackends(backends map[string][]model.NodeName) {
	kinds := slices.Sorted(maps.Keys(backends))
	if len(kinds) > 1 {
		r.refuse(UnknownBackend, "Give all nodes the same, or delete the Nodes that have gone.", "flannel's backend is %.40q on %s, and %.40q on %s", kinds[0], some(backends[kinds[0]]), kinds[1], some(backends[kinds[1]]))
	} else if !slices.Contains(liveBackends, kinds[0]) {
		r.refuse(UnknownBackend, cutOver, "flannel's backend is %.40q, and twill can run beside only %s", kinds[0], some(liveBackends))
	}
}

// podRanges prefers flannel's word, as that is what it routes and spares its masquerade.
func (r *Report) podRanges(f Facts, backends map[string][]model.NodeName) []netip.Prefix {
	const cure = "Give the one that flanneld reads as --net-conf."
	if f.NetConfSource == "" {
		if len(f.PodRanges) == 0 {
			r.refuse(BadNetConf, cure, "no %s was found, and nothing else tells the pod range", flannel.NetConfName)
		}
		return f.PodRanges
	}
	conf, err := flannel.ParseNetConf(f.NetConf)
	switch {
	case err != nil:
		r.refuse(BadNetConf, cure, "%s cannot be read: %v", f.NetConfSource, err)
	case backends[conf.Backend] == nil:
		r.refuse(BadNetConf, "Restart flannel, so that it takes that up. Or: "+cure, "%s has the backend %.40q, which no node runs", f.NetConfSource, conf.Backend)
	case len(f.PodRanges) > 0 && !slices.Equal(f.PodRanges, conf.Networks):
		r.warn("%s has the range %s, and %s %s. twill takes flannel's, and refuses a later Node whose block lies outside it", f.NetConfSource, some(conf.Networks), f.PodRangesSource, some(f.PodRanges))
	}
	return conf.Networks
}

// checkBlocks finds what would keep a node from joining with the range that it has.
func (r *Report) checkBlocks(f Facts, ranges []netip.Prefix) {
	const recreate = "Delete each such Node, and let it register again."
	if len(ranges) == 0 {
		return
	}
	if _, err := ipam.NewRange(ipam.DefaultRangeName, ranges); err != nil {
		r.refuse(BadRanges, cutOver, "twill cannot take flannel's range: %v", err)
	}
	for _, services := range f.ServiceRanges {
		if i := slices.IndexFunc(ranges, services.Overlaps); i >= 0 {
			r.refuse(BadRanges, "Move the pods to a free range. "+cutOver, "the pod range %s overlaps the Services' %s", ranges[i], services)
		}
	}
	if names := f.names(func(n Node) bool {
		return n.Flannel.Backend != "" && (len(n.PodCIDRs) == 0 || slices.ContainsFunc(n.PodCIDRs, func(p netip.Prefix) bool { return !model.Covers(ranges, p.Addr()) }))
	}); len(names) > 0 {
		r.refuse(BadRanges, "If that range is wrong, give flanneld's own as --net-conf. Otherwise: "+recreate, "the spec.podCIDRs of %s are missing, or lie outside %s", some(names), some(ranges))
	}
	type held struct {
		block netip.Prefix
		by    model.NodeName
	}
	var blocks []held
	for _, n := range f.Nodes {
		for _, block := range n.PodCIDRs {
			blocks = append(blocks, held{block, n.Name})
		}
	}
	slices.SortStableFunc(blocks, func(a, b held) int { return a.block.Compare(b.block) })
	for i := 1; i < len(blocks); i++ {
		if a, b := blocks[i-1], blocks[i]; a.block.Overlaps(b.block) {
			r.refuse(BadRanges, recreate, "%s has %s, which overlaps %s of %s", a.by, a.block, b.block, b.by)
			return
		}
	}
}

// warnOfChanges names what will behave otherwise under twill.
func (r *Report) warnOfChanges(f Facts) {
	switch enforced := len(f.names(func(n Node) bool { return n.K3s != nil && n.K3s.Policy })) > 0; {
	case f.Policies == 0:
	case enforced:
		r.warn("twill enforces the cluster's %d NetworkPolicies only on the pods that it starts: keep k3s's controller on until flannel's pods have been recreated", f.Policies)
	default:
		r.warn("flannel ignores the cluster's %d NetworkPolicies, and twill enforces them on the pods that it starts: check them, or install with --disable-network-policy", f.Policies)
	}
	conf, _ := flannel.ParseNetConf(f.NetConf) // one that cannot be read is refused
	if conf.DirectRouting || slices.ContainsFunc(f.Nodes, func(n Node) bool { return n.Flannel.Backend == "host-gw" }) {
		r.warn("flannel routes directly, so a connection from a host or a NodePort to a pod on another node has the host's own address. One that is older than twill is reset when both nodes are switched")
	}
	if d, found := f.flannelDaemon(); found && !d.Masquerades {
		r.warn("flanneld has no --ip-masq. On a switched node, pods leave the cluster under the node's address, and after the finish nothing outside reaches them by theirs")
	}
	if names := f.names(func(n Node) bool { return n.Lost && n.stage() == model.StageStandby }); len(names) > 0 {
		r.warn("the kubelets of %s do not report: bring them back or delete their Nodes, as all must be switched before the finish", some(names))
	}
	for _, n := range f.Nodes {
		if len(n.Flannel.Garbled) > 0 {
			r.warn("%s has no address in %s, so twill ignores that", n.Name, some(n.Flannel.Garbled))
		}
		if n.Label != "" && model.ParseStage(n.Label) == "" {
			r.warn("%s has the label %s=%s, which is none of standby, switched and finished, so twill ignores it", n.Name, model.StageLabel, n.Label)
		}
	}
}
