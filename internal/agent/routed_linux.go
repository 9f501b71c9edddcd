package agent

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/guard"
	"github.com/twillnet/twill/internal/hostnet"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/plan"
	"github.com/twillnet/twill/internal/pods"
	"github.com/twillnet/twill/internal/policy"
	"github.com/twillnet/twill/internal/wake"
)

const (
	// verifyInterval is how long a change that wakes nobody, such as a flushed
	// firewall, can go unnoticed.
	verifyInterval = time.Second
	// verifyRest keeps a storm of changes, or a program that fights back, from taking a core.
	verifyRest = 50 * time.Millisecond
	// podSyncInterval is how often the pods are checked in full though nothing suggests a change.
	podSyncInterval = time.Minute
)

// repairPod is the kind of any repair to a pod's host link or routes.
const repairPod = "pod"

// routedHost is a Linux host. It makes the kernel match the latest plan, and keeps it so.
type routedHost struct {
	agent  *Agent
	pods   *pods.Service
	guard  *guard.Guard
	engine model.Engine
	// whyUserspace is nil unless that is for want of the kernel's.
	whyUserspace error
	plans        latest[plan.Host]
	counters     hostnet.Counters
	countersLog  rate.Sometimes

	// The rest belongs to run.
	host *hostnet.Host
	want plan.Host
	// written are the addresses in the environment file.
	written []netip.Addr
	// podsSynced is zero while the pods are not known to be right.
	podsSynced time.Time
	// flannelGone says that this run has seen nothing left of it.
	flannelGone, leasesMissed bool
}

func nativeHost(a *Agent) host {
	return &routedHost{agent: a, plans: newLatest[plan.Host](), countersLog: rate.Sometimes{Interval: time.Minute}}
}

func (k *routedHost) prepare() (_ podService, err error) {
	if err := hostnet.Check(); err != nil {
		return nil, err
	}
	if err := k.chooseEngine(); err != nil {
		return nil, err
	}
	if k.pods, err = pods.Open(k.agent.stateDir(), k.agent.log); err != nil {
		return nil, err
	}
	a := k.agent
	k.guard, err = guard.Open(guard.Config{
		StateDir: a.stateDir(), Tenants: k.pods.Tenants, Log: a.log,
		Ask:         func(q policy.Question) policy.Assurance { return a.loop.Load().uplinks.ask(q) },
		Repaired:    func() { a.noteRepair(hostnet.RepairFirewall, "the table "+model.PodTable) },
		ReportTable: a.reporter(problemGuard, "cannot set up policies and hostPorts"), ReportDisk: a.reporter(problemGuardDisk, "cannot save the policies"),
	})
	if err != nil {
		return nil, err
	}
	k.pods.Guard, a.onRules = k.guard, k.guard.Update
	return k.pods, k.takePort()
}

func (k *routedHost) replan(l *loop) int {
	want := plan.For(l.planInput())
	k.guard.Configure(l.view.Ranges.Policies, want.Aliases())
	k.plans.put(want)
	var tooLarge error
	if configured := l.agent.config.MTU; configured > want.MTU {
		tooLarge = fmt.Errorf("--mtu is %d, and at most %d fits, which pods get: lower it or leave it out", configured, want.MTU)
	}
	l.agent.reportOnce(problemMTU, "no link carries the configured MTU", tooLarge)
	return want.MTU
}

func (*routedHost) inheritedRoutes() (map[netip.Prefix]plan.Route, error) {
	return hostnet.InheritedRoutes()
}

func (k *routedHost) describe(_ *loop, s *admin.Status) { s.Policy = k.guard.Describe() }

// noteRepair is for one of the engine's, after which the host may need more. Any goroutine may call it.
func (k *routedHost) noteRepair(kind, what string) {
	k.agent.noteRepair(kind, what)
	wake.Nudge(k.agent.state.disturbed)
}

func (k *routedHost) run(ctx context.Context, l *loop) error {
	ctx, stop := context.WithCancel(ctx)
	var guarding sync.WaitGroup
	defer guarding.Wait()
	defer stop()
	guarding.Go(func() { k.guard.Run(ctx) })
	go l.watchShortcuts(ctx, hostnet.ActiveDestinations)
	select {
	case <-ctx.Done():
		return nil
	case k.want = <-k.plans:
	}
	k.host = hostnet.NewHost(k.agent.footprint, k.agent.noteRepair)
	defer k.host.Close()
	if err := k.start(); err != nil {
		return err
	}

	ticker := time.NewTicker(verifyInterval)
	defer ticker.Stop()
	disturbed := k.agent.state.disturbed
	var rested <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			k.endDetours()
			return nil
		case want := <-k.plans:
			k.apply(want)
		case <-disturbed:
			k.settle(k.host.Verify())
			disturbed, rested = nil, time.After(verifyRest)
		case <-rested:
			disturbed = k.agent.state.disturbed
		case <-ticker.C:
			k.settle(k.host.Verify())
			k.tendPods()
		}
	}
}

// endDetours is for when nothing will notice that the direct way to an API server is back.
// A kubelet may need that way to start the next agent.
func (k *routedHost) endDetours() {
	if len(k.want.Detours) > 0 {
		k.want.Detours = nil
		if err := k.host.Apply(k.want); err != nil {
			k.agent.log.Warn("cannot leave the host as it should be", "error", err)
		}
	}
}

// apply moves the routes to a new mesh address before the old one goes.
func (k *routedHost) apply(want plan.Host) {
	old := k.want.Addresses
	if k.want = want; !slices.Equal(old, want.Addresses) {
		want.Lingering = slices.DeleteFunc(slices.Clone(old), func(addr netip.Addr) bool { return slices.Contains(want.Addresses, addr) })
		k.settle(k.host.Apply(want))
		k.syncPods()
		k.agent.log.Info("the mesh addresses have changed", "addresses", want.Addresses)
	}
	k.settle(k.host.Apply(k.want))
	k.followStage(false)
}

func (k *routedHost) start() error {
	err := k.host.Apply(k.want)
	if !k.host.Usable() {
		return err
	}
	k.settle(err)
	k.agent.state.migration.Store(&model.Migration{Stage: k.want.Stage})
	k.syncPods()
	if err := k.agent.declareReady("addresses", k.want.Addresses, "blocks", k.want.Blocks, "mtu", k.want.MTU); err != nil {
		return err
	}
	k.followStage(true)
	k.agent.checkCNIConfig()
	return nil
}

// settle takes the outcome of a change to the host.
func (k *routedHost) settle(err error) {
	k.agent.reporter(problemHost, "cannot set up the host's network")(err)
	if k.agent.state.usable.Store(k.host.Usable()); k.host.Usable() {
		if !slices.Equal(k.written, k.want.Addresses) {
			err := writeNodeEnv(k.agent.config.DataDir, k.want.Addresses)
			if k.agent.reporter(problemEnv, "cannot write the mesh address to a file")(err); err == nil {
				k.written = k.want.Addresses
			}
		}
		network := pods.Network{Blocks: k.want.Open, Revision: k.want.Revision, Gateways: k.want.Addresses, MTU: k.want.MTU}
		k.shareWithFlannel(&network)
		k.pods.SetNetwork(network)
	}
}

func (k *routedHost) tendPods() {
	stirred := k.host.Stirred() || time.Since(k.podsSynced) > podSyncInterval || k.pods.Unsettled()
	if stirred {
		k.syncPods()
	}
	k.followStage(stirred)
	k.agent.checkCNIConfig()
}

func (k *routedHost) syncPods() {
	repaired, err := k.pods.Sync()
	for _, link := range repaired {
		k.agent.noteRepair(repairPod, "the link "+link)
	}
	k.agent.reporter(problemPods, "cannot check the pods' addresses")(err)
	if k.podsSynced = time.Now(); err != nil {
		k.podsSynced = time.Time{}
	}
	var strays error
	if addrs := k.pods.Outside(k.want.Blocks); len(addrs) > 0 {
		strays = fmt.Errorf("their addresses, such as %s, are from before this node joined: recreate them", addrs[0])
	}
	k.agent.reporter(problemStrays, "other nodes cannot reach some pods")(strays)
}
