package server

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/twillnet/twill/internal/hostnet"
	"github.com/twillnet/twill/internal/ipam"
	"github.com/twillnet/twill/internal/kube/kubeapi"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/registry"
	"github.com/twillnet/twill/internal/wake"
)

const (
	// passInterval is how soon what is only a matter of time is seen to, and passRest
	// lets a burst of changes share a pass.
	passInterval = 2 * time.Second
	passRest     = 100 * time.Millisecond
	// surveyInterval is how often what no watch tells is read again.
	surveyInterval = 30 * time.Second
	// cutOffAfter is longer than an API server takes to restart.
	cutOffAfter = 10 * time.Second
	// writers is how many nodes are dealt with at once.
	writers = 8
)

// follower makes the members agree with a cluster's Nodes, and reports on them there.
// Every server runs one, and none leads: each write to the store is the same whoever
// makes it, and a node is reported on by the server that its agent has chosen.
type follower struct {
	*Server
	// client and mirror are nil until the cluster is there.
	client atomic.Pointer[kubeapi.Client]
	mirror atomic.Pointer[kubeapi.Mirror[kubeapi.Node]]

	stale, serversStale chan struct{}
	warnings            rate.Sometimes
	// reviews keeps strangers from loading the API server, however many addresses they have.
	reviews  *rate.Limiter
	reporter reporter
}

func newFollower(s *Server) *follower {
	f := &follower{Server: s, stale: make(chan struct{}, 1), serversStale: make(chan struct{}, 1), warnings: rate.Sometimes{Interval: time.Minute}}
	f.reviews = rate.NewLimiter(200, 1000)
	f.reporter = reporter{follower: f, notes: map[model.NodeName]*notes{}}
	return f
}

func (f *follower) nudge()          { wake.Nudge(f.stale) }
func (f *follower) serversChanged() { wake.Nudge(f.serversStale) }

func (f *follower) nodes() (map[model.NodeName]kubeapi.Node, bool) {
	if mirror := f.mirror.Load(); mirror != nil {
		return mirror.All()
	}
	return nil, false
}

func (f *follower) warn(ctx context.Context, err error) {
	if err != nil && ctx.Err() == nil {
		f.warnings.Do(func() { f.log.Warn("cannot follow Kubernetes; pod traffic does not depend on that", "error", err) })
	}
}

func (f *follower) run(ctx context.Context) {
	if f.config.InCluster {
		var publisher sync.WaitGroup
		publisher.Go(func() { f.keepPublished(ctx) })
		publisher.Go(func() {
			for ; ctx.Err() == nil; wake.Sleep(ctx, time.Second, nil) {
				f.hub.setCutOff(f.registry.CutOffFor() > cutOffAfter)
			}
		})
		f.follow(ctx, f.client.Load(), func() bool { return true })
		publisher.Wait()
		return
	}
	// The file appears when the cluster does, and changes when its certificates are renewed.
	for ; ctx.Err() == nil; wake.Sleep(ctx, time.Second, nil) {
		content, err := os.ReadFile(f.config.Kubeconfig)
		var client *kubeapi.Client
		if err == nil {
			client, err = kubeapi.FromKubeconfig(f.config.Kubeconfig)
		}
		if err == nil {
			_, err = client.Endpoints(ctx) // the mirrors would wait ever longer for a cluster that is starting
		}
		if f.warn(ctx, err); err == nil {
			f.client.Store(client)
			f.follow(ctx, client, func() bool {
				now, err := os.ReadFile(f.config.Kubeconfig)
				return err != nil || bytes.Equal(now, content)
			})
		}
	}
}

// follow goes on for as long as current says that the client is.
func (f *follower) follow(ctx context.Context, client *kubeapi.Client, current func() bool) {
	ctx, cancel := context.WithCancel(ctx)
	var mirrors sync.WaitGroup
	defer mirrors.Wait()
	defer cancel()
	failed := func(err error) { f.warn(ctx, err) }
	define := func() bool {
		if f.config.InCluster {
			return true
		}
		err := client.InstallCRDs(ctx)
		failed(err)
		return err == nil
	}
	defined := define()
	nodes, statuses := client.MirrorNodes(f.nudge, failed), client.MirrorStatuses(f.nudge, failed)
	ranges := client.MirrorClusterCIDRs(f.nudge, failed)
	mirrors.Go(func() { ranges.Run(ctx) })
	mirrors.Go(func() { nodes.Run(ctx) })
	mirrors.Go(func() { statuses.Run(ctx) })
	mirrors.Go(func() { f.followEndpoints(ctx, client) })
	mirrors.Go(func() { f.answerInquiries(ctx, client) })
	if f.policies != nil {
		mirrors.Go(func() { f.policies.follow(ctx, client, failed) })
	}
	f.mirror.Store(nodes)
	f.reporter.since = time.Now()
	f.log.Info("following Kubernetes")

	var servers map[netip.Addr][]model.NodeName
	for surveyed := (time.Time{}); ctx.Err() == nil && current(); wake.Sleep(ctx, passInterval, f.stale) {
		var err error
		if time.Since(surveyed) > surveyInterval {
			if servers, err = f.serverAddresses(ctx, client); err == nil {
				surveyed = time.Now()
			}
		}
		start := time.Now()
		if err == nil {
			err = errors.Join(f.followRanges(ctx, client, ranges), f.pass(ctx, client, statuses, servers))
		}
		rest := min(max(passRest, 3*time.Since(start)), time.Second) // the passes of a large cluster must leave time for the agents
		if failed(err); err != nil || !defined {
			rest, defined = time.Second, define() // after an error, it may be a new cluster
		}
		wake.Sleep(ctx, rest, nil)
	}
}

// serverAddresses returns those that no Node may draw traffic from by claiming them.
func (f *follower) serverAddresses(ctx context.Context, client *kubeapi.Client) (map[netip.Addr][]model.NodeName, error) {
	apiServers, err := client.Endpoints(ctx)
	owners := map[netip.Addr][]model.NodeName{}
	for _, addr := range apiServers {
		owners[addr.Addr()] = nil
	}
	if f.config.InCluster {
		return owners, err // each pass adds twill's own, on which all servers must agree
	}
	hostLinks, linksErr := hostnet.Links()
	for _, link := range hostLinks {
		for _, prefix := range link.Addrs {
			owners[prefix.Addr()] = []model.NodeName{f.config.OwnNode}
		}
	}
	for _, host := range f.config.Advertise {
		if addr, err := netip.ParseAddr(string(host)); err == nil {
			owners[addr] = []model.NodeName{f.config.OwnNode}
		}
	}
	return owners, errors.Join(err, linksErr)
}

func (f *follower) judgeClaims(nodes map[model.NodeName]kubeapi.Node, servers map[netip.Addr][]model.NodeName) map[model.NodeName]ipam.Verdict {
	ranges := f.registry.Layout().View()
	guarded := ipam.Guarded{Ranges: slices.Concat(ranges.Pods, ranges.Services), Servers: maps.Clone(servers)}
	for _, s := range f.registry.Servers() {
		for _, host := range s.Hosts {
			if addr, err := netip.ParseAddr(host); err == nil {
				guarded.Servers[addr] = append(slices.Clone(guarded.Servers[addr]), s.Name)
			}
		}
	}
	f.apiSources().guard(guarded.Servers)
	var claimants []ipam.Claimant
	for _, name := range slices.Sorted(maps.Keys(nodes)) {
		n := nodes[name]
		claimants = append(claimants, ipam.Claimant{Name: name, Internal: n.Internal, External: n.External, ControlPlane: n.ControlPlane})
	}
	return ipam.JudgeClaims(claimants, guarded)
}

func (f *follower) pass(ctx context.Context, client *kubeapi.Client, mirror *kubeapi.Mirror[kubeapi.NodeStatus], servers map[netip.Addr][]model.NodeName) error {
	nodes, known := f.nodes()
	if !known {
		f.nudge()
		return nil
	}
	if f.config.InCluster {
		var podCIDRs []netip.Prefix
		for _, node := range nodes {
			podCIDRs = append(podCIDRs, node.PodCIDRs...)
		}
		f.registry.SetPodCIDRs(podCIDRs)
	}
	verdicts := f.judgeClaims(nodes, servers)
	var group errgroup.Group
	group.SetLimit(writers)
	for _, member := range f.registry.Nodes() {
		node, found := nodes[member.Name]
		want := f.kubeOf(node, verdicts[member.Name].Carried)
		switch {
		case member.Kube.Equal(want) && found && f.config.FillPodCIDRs && len(node.PodCIDRs) == 0:
			group.Go(func() error { return fillPodCIDRs(ctx, client, node, member) })
		case member.Kube.Equal(want):
		case !found, f.config.InCluster && member.Kube.UID != node.UID:
			group.Go(func() error { return f.dismiss(ctx, client, member) })
		default:
			group.Go(func() error { return f.record(ctx, client, member, want) })
		}
	}
	return errors.Join(group.Wait(), f.reporter.pass(ctx, client, nodes, mirror, verdicts))
}

func (s *Server) kubeOf(node kubeapi.Node, carried []netip.Addr) registry.Kube {
	return registry.Kube{UID: node.UID, Internal: carried, Settings: s.settingsOf(node), Stage: s.stageOf(node), Labels: node.Labels, PodCIDRs: node.PodCIDRs, NodeIPs: node.Internal}
}

// fillPodCIDRs gives the blocks of the mesh addresses, which are the last to be returned.
func fillPodCIDRs(ctx context.Context, client *kubeapi.Client, node kubeapi.Node, member registry.Node) error {
	if err := client.SetPodCIDRs(ctx, node, model.FirstBlocks(member.Blocks)); err != nil {
		return fmt.Errorf("fill in the spec.podCIDRs of %s: %w", node.Name, err)
	}
	return nil
}

// record asks the API server first, or a mirror that lags would undo what another server
// has recorded, over and over, and restart the agent each time.
func (f *follower) record(ctx context.Context, client *kubeapi.Client, member registry.Node, want registry.Kube) error {
	node, found, err := client.Node(ctx, member.Name)
	if err != nil || !found || !f.kubeOf(node, want.Internal).Equal(want) {
		return err
	}
	return f.registry.SetKube(ctx, member.ID(), want)
}

// dismiss asks the API server first, since another server may have heard of a new Node sooner.
func (f *follower) dismiss(ctx context.Context, client *kubeapi.Client, member registry.Node) error {
	node, found, err := client.Node(ctx, member.Name)
	if err != nil || found && (node.UID == member.Kube.UID || !f.config.InCluster) {
		return err
	}
	if err := f.registry.Depart(ctx, member); err != nil {
		return fmt.Errorf("remove the node %s: %w", member.Name, err)
	}
	f.log.Info("node removed, as its Node was deleted", "node", member.Name)
	return nil
}
