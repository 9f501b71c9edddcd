package agent

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/twillnet/twill/internal/checkup"
	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/hostnet"
	"github.com/twillnet/twill/internal/hostnet/podlink"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/podapi"
	"github.com/twillnet/twill/internal/pods"
)

// This file sends an exam's packets, from the host and from a test pod.

// lastTrialTime is for what is tested once the paths are known to work.
const lastTrialTime = 1500 * time.Millisecond

func pingAll(ctx context.Context, from checkup.Origin, addrs []netip.Addr, size int) []diagnose.Trial {
	trials := make([]diagnose.Trial, len(addrs))
	var pinging sync.WaitGroup
	for i, addr := range addrs {
		pinging.Go(func() { trials[i] = from.Ping(ctx, addr, size) })
	}
	pinging.Wait()
	return trials
}

// sharedWith returns those of addrs that one of sources can reach.
func sharedWith(sources, addrs []netip.Addr) []netip.Addr {
	return slices.DeleteFunc(slices.Clone(addrs), func(addr netip.Addr) bool {
		return !slices.ContainsFunc(sources, func(source netip.Addr) bool { return source.Is4() == addr.Is4() })
	})
}

func passed(trials []diagnose.Trial) bool {
	return len(trials) > 0 && !slices.ContainsFunc(trials, func(t diagnose.Trial) bool { return t.Failure != "" })
}

// isOurs reports whether twill carries the packets to a peer, and a Linux host answers them.
func (x *examination) isOurs(peer model.Node) bool {
	return !peer.Windows && !x.self.Stage.LeavesToFlannel(peer.Stage)
}

// eachLinuxPeer runs test for all of them at once.
func (x *examination) eachLinuxPeer(testing *sync.WaitGroup, test func(model.Node, *diagnose.PeerTrial)) {
	for i, peer := range x.peers {
		if x.isOurs(peer) {
			testing.Go(func() { test(peer, &x.exam.Peers[i]) })
		}
	}
}

func (k *routedHost) testTraffic(ctx context.Context, x *examination, hostSeen, settled <-chan struct{}) {
	if slices.ContainsFunc(x.peers, func(n model.Node) bool { return n.Windows }) {
		x.miss("packets to Windows nodes", "only probes are sent to them, and none by VXLAN: if their pods are cut off, open its UDP port, by default 4789, between them and their Linux neighbours")
	}
	if slices.ContainsFunc(x.peers, func(n model.Node) bool { return x.self.Stage.LeavesToFlannel(n.Stage) }) {
		x.miss("packets that flannel carries", "between two nodes of which one is not switched, only twill's probes are sent")
	}
	var testing sync.WaitGroup
	defer testing.Wait()
	x.eachLinuxPeer(&testing, func(peer model.Node, t *diagnose.PeerTrial) {
		t.FromHost = pingAll(x.trials, nil, sharedWith(x.self.Addresses, peer.Addresses), 0)
	})
	pod, trial := k.startTestPod(x)
	if x.exam.Pod = trial; pod == nil {
		return
	}
	defer k.stopTestPod(pod)
	x.eachLinuxPeer(&testing, func(peer model.Node, t *diagnose.PeerTrial) {
		t.FromPod = pingAll(x.trials, pod.Run, sharedWith(pod.Addrs, peer.Addresses), 0)
	})
	testing.Go(func() { trial.OwnNode = pingAll(x.trials, pod.Run, sharedWith(pod.Addrs, x.self.Addresses), 0) })
	testing.Go(func() {
		if own := sharedWith(pod.Addrs, x.self.Addresses); len(own) > 0 {
			trial.OwnPort = checkup.Origin(pod.Run).ConnectToHost(x.trials, own[0])
		}
	})
	testing.Go(func() { x.awaitKnocks(pod) })
	testing.Go(func() { <-hostSeen; k.testServices(x, pod) })
	testing.Wait()
	<-settled

	ctx, cancel := context.WithTimeout(ctx, lastTrialTime)
	defer cancel()
	x.eachLinuxPeer(&testing, func(peer model.Node, t *diagnose.PeerTrial) {
		if passed(t.FromPod) {
			t.Large = pingAll(ctx, pod.Run, sharedWith(pod.Addrs, peer.Addresses), t.MTU)
		}
	})
	if !slices.ContainsFunc(x.exam.Peers, func(t diagnose.PeerTrial) bool { return passed(t.FromHost) }) {
		if other, err := k.pods.StartTestPod(); err != nil {
			x.miss("forwarding", "no peer answers, and a second test pod could not start: "+err.Error())
		} else {
			trial.Neighbour = pingAll(ctx, pod.Run, sharedWith(pod.Addrs, other.Addrs), 0)
			k.stopTestPod(other)
		}
	}
	testing.Wait()
}

// awaitKnocks has each peer open a flow to the pod, which a firewall may treat otherwise than an answer.
func (x *examination) awaitKnocks(pod *pods.TestPod) {
	place := map[netip.Addr]int{}
	for i, peer := range x.peers {
		if mesh := sharedWith(pod.Addrs[:1], peer.Addresses); len(mesh) > 0 && x.isOurs(peer) {
			place[mesh[0]] = i
		}
	}
	trials := checkup.Origin(pod.Run).AwaitKnocks(x.trials, pod.Addrs[0], slices.Collect(maps.Keys(place)), func(silent []netip.Addr, to netip.AddrPort) {
		_ = x.ask(x.trials, func(l *loop) { // the trials end with it
			for _, addr := range silent {
				l.machine.AskKnock(x.peers[place[addr]].ID, to)
			}
		})
	})
	for addr, trial := range trials {
		x.exam.Peers[place[addr]].ToPod = trial
	}
}

func (k *routedHost) startTestPod(x *examination) (*pods.TestPod, *diagnose.PodTrial) {
	pod, err := k.pods.StartTestPod()
	if err == nil {
		return pod, &diagnose.PodTrial{Addresses: pod.Addrs}
	}
	x.miss("pods, Services and DNS", "there is no test pod: "+err.Error())
	if errors.Is(err, podlink.ErrNamespace) { // it says nothing of real pods, whose namespace the runtime makes
		return nil, nil
	}
	refusal, _ := errors.AsType[*podapi.Error](err)
	return nil, &diagnose.PodTrial{Failure: err.Error(), Full: refusal != nil && refusal.Reason == podapi.Full}
}

func (k *routedHost) stopTestPod(pod *pods.TestPod) {
	if err := pod.Stop(); err != nil {
		k.agent.log.Warn("cannot clear up after a test pod", "error", err)
	}
}

// testServices calls a silence a fault only at an address that the cluster has named, and that no policy may be guarding.
func (k *routedHost) testServices(x *examination, pod *pods.TestPod) {
	if len(x.ranges.Services) == 0 || !k.agent.config.InPod && x.exam.Host.KubeProxy == nil && !checkup.HasKubelet(x.trials) {
		x.miss("Services and DNS", "neither a kubelet nor kube-proxy runs on the node")
		return
	}
	const usualDNS = 10
	usual := func(n int, port uint16) netip.AddrPort {
		addr := x.ranges.Services[0].Addr()
		for range n {
			addr = addr.Next()
		}
		return netip.AddrPortFrom(addr, port)
	}
	service, dns := x.ranges.API.Service, x.ranges.API.DNS
	var serviceDoubt, dnsDoubt string
	if !service.IsValid() {
		service, serviceDoubt = usual(1, model.APIServicePort), "that is only its usual address: give the server --kubeconfig"
	}
	if !dns.IsValid() {
		dns, dnsDoubt = usual(usualDNS, model.DNSPort), "that is only its usual address, as no server knows of a DNS Service in kube-system"
	} else if k.guard.HasPolicies() {
		dnsDoubt = "a NetworkPolicy may be why, as none can name the test pod"
	}
	weigh := func(check, doubt string, t diagnose.Trial) *diagnose.Trial {
		if t.Failure == "" || doubt == "" {
			return &t
		}
		x.miss(check, t.To+": "+t.Failure+", but "+doubt)
		return nil
	}
	if len(sharedWith(pod.Addrs, []netip.Addr{service.Addr(), dns.Addr()})) < 2 {
		x.miss("Services and DNS", "the node's pods lack their address family")
		return
	}
	var testing sync.WaitGroup
	defer testing.Wait()
	testing.Go(func() {
		x.exam.Pod.Service = weigh("Services", serviceDoubt, checkup.Origin(pod.Run).Connect(x.trials, service))
	})
	answer, from := checkup.Origin(pod.Run).Resolve(x.trials, dns, service.Addr())
	x.exam.Pod.DNS = weigh("cluster DNS", dnsDoubt, answer)
	if from.IsValid() {
		if source, backend := hostnet.TranslatedFlow(from, dns); model.Covers(x.ranges.Pods, backend) && source != from.Addr() {
			x.exam.Pod.SeenAs = source
		}
	}
}
