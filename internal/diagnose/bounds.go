package diagnose

import (
	"slices"

	"github.com/twillnet/twill/internal/model"
)

// MaxPeers is the most that one node tests, which keeps an exam of a whole cluster linear in its size.
const MaxPeers = 32

// These are more than an honest exam has.
const (
	maxRanges = 256
	maxListed = 64
	maxTrials = 4
)

func atMost[T any](items []T, n int) []T { return slices.Clone(items[:min(len(items), n)]) }

// Confine holds a member's exam to its own node, to peers that exist, and to a size that is cheap to judge.
// It reports false for one that is no exam.
func (e *Exam) Confine(node model.NodeName, isMember func(model.NodeName) bool) bool {
	h := &e.Host
	e.Node, e.PodRanges, e.ServiceRanges = node, atMost(e.PodRanges, maxRanges), atMost(e.ServiceRanges, maxRanges)
	e.Problems, e.Gaps, e.APIServers = atMost(e.Problems, maxListed), atMost(e.Gaps, maxListed), atMost(e.APIServers, maxListed)
	e.Servers, e.Twins = atMost(e.Servers, model.MaxServers), atMost(e.Twins, MaxPeers)
	h.Addresses, h.Networks, h.Rivals, h.CNIMissing = atMost(h.Addresses, maxListed), atMost(h.Networks, maxListed), atMost(h.Rivals, maxListed), atMost(h.CNIMissing, maxTrials)
	h.ForwardFilters, h.InputFilters, h.OutputFilters = atMost(h.ForwardFilters, MaxEvidence), atMost(h.InputFilters, MaxEvidence), atMost(h.OutputFilters, MaxEvidence)
	if p := h.KubeProxy; p != nil {
		p.ClusterCIDRs = atMost(p.ClusterCIDRs, maxTrials)
	}
	if p := e.Pod; p != nil {
		p.OwnNode, p.Neighbour = atMost(p.OwnNode, maxTrials), atMost(p.Neighbour, maxTrials)
	}
	e.Peers = slices.DeleteFunc(atMost(e.Peers, MaxPeers), func(p PeerTrial) bool { return !isMember(p.Peer) })
	for i := range e.Peers {
		p := &e.Peers[i]
		p.Silent, p.FromHost, p.FromPod, p.Large = atMost(p.Silent, maxTrials), atMost(p.FromHost, maxTrials), atMost(p.FromPod, maxTrials), atMost(p.Large, maxTrials)
	}
	return e.Agent == AgentRunning || e.Agent == AgentJoining || e.Agent == AgentHung
}
