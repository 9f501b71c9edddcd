package diagnose

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/model"
)

// This file judges what one node shows by itself.

func (v *verdict) judgeAgent(e Exam) {
	switch e.Agent {
	case AgentHung:
		v.add(fault{code: AgentIsHung, at: e.Node, evidence: lines("%s: its control socket is open, and says nothing", e.Node)})
	case AgentStopped:
		v.add(fault{code: AgentIsStopped, at: e.Node, evidence: lines("%s has joined a cluster, and nothing listens on its control socket", e.Node)})
	case AgentAbsent:
		v.add(fault{code: NotJoined, at: e.Node, evidence: lines("%s: no twill runs, and the data directory has no certificate", e.Node)})
	case AgentJoining:
		v.add(fault{code: NotJoined, at: e.Node, evidence: lines("%s: twill runs, and keeps trying to join", e.Node), cure: "Wait a moment, and read twill's log."})
	case AgentRunning:
	}
	v.takeProblems(e.Node, e.Problems, e.Port)
	for _, g := range e.Gaps {
		v.gaps = append(v.gaps, gap{g, e.Node})
	}
	for _, api := range e.APIServers {
		v.add(fault{code: APIServerSick, at: e.Node, evidence: lines("the API server at %s is %s: %s", api.Address, api.State, api.Why)})
	}
}

func (v *verdict) takeProblems(node model.NodeName, problems []Problem, port uint16) {
	for _, p := range problems {
		f := fault{code: p.Code, at: node, evidence: lines("%s: %s", node, p.Text)}
		switch i := rank(p.Code); {
		case p.Code == PortInUse:
			f.cure = fmt.Sprintf("Stop the program that 'ss -ulpn sport = :%d' names, or start twill with another --node-port.", port)
		case i < 0 || kinds[i].cure == "" || p.Code == NoServerAnswers: // from a newer agent
			v.miss(node, "a fault that this version does not know", p.Text)
			continue
		}
		v.add(f)
	}
}

func (v *verdict) judgeHost(e Exam) {
	h := e.Host
	if len(h.Addresses) == 0 && slices.ContainsFunc(e.Servers, func(s ServerTrial) bool { return s.Reach != ReachOpen }) {
		v.add(fault{code: NoNetwork, at: e.Node, evidence: lines("%s has no link that is up and has an address", e.Node)})
	}
	for _, r := range h.Rivals {
		v.add(fault{
			code: DuplicateAddress, at: e.Node, evidence: lines("%s has %s on %s, and the machine with the MAC %s answers for it too", e.Node, r.Addr, r.Link, r.MAC),
			cure: "Give one of the two another address, or reserve this one in the DHCP server.",
		})
	}
	for _, twin := range e.Twins {
		v.add(fault{
			code: DuplicateAddress, at: e.Node, evidence: lines("%s and %s both offer %s", min(e.Node, twin.Peer), max(e.Node, twin.Peer), twin.Addr),
			cure: "Give each its own --node-external-ip or, behind one router, its own --node-port.",
		})
	}
	v.judgeOverlap(e, "pod", e.PodRanges)
	v.judgeOverlap(e, "Service", e.ServiceRanges)
	if h.MaxFlows > 0 && h.Flows >= h.MaxFlows-h.MaxFlows/50 {
		v.add(fault{code: ConntrackFull, at: e.Node, evidence: lines("%s tracks %d connections, of at most %d", e.Node, h.Flows, h.MaxFlows)})
	}
	if h.CNIInFront != "" {
		v.add(fault{
			code: CNIInFront, at: e.Node, evidence: lines("%s: the container runtime takes %s, as it sorts first", e.Node, h.CNIInFront),
			cure: fmt.Sprintf("Remove the network that wrote it, run: rm %s. Then recreate the pods that it has started.", shellWord(h.CNIInFront)),
		})
	}
	for _, path := range h.CNIMissing {
		v.add(fault{code: CNIMissing, at: e.Node, evidence: lines("%s lacks %s", e.Node, path)})
	}
}

// shellWord keeps a name from meaning anything else in a command that is pasted.
func shellWord(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }

func (v *verdict) judgeOverlap(e Exam, what string, ranges []netip.Prefix) {
	for _, n := range e.Host.Networks {
		i := slices.IndexFunc(ranges, n.Prefix.Overlaps)
		if i < 0 || what != "pod" && n.Prefix.IsSingleIP() { // kube-proxy puts Service addresses on links
			continue
		}
		f := fault{code: RangeOverlapsLAN, at: e.Node, evidence: lines("%s has %s on %s, which the %s range %s hides", e.Node, n.Prefix, n.Link, what, ranges[i])}
		f.harmless = what == "pod" && !e.Presumed && !slices.ContainsFunc(e.Host.Addresses, func(a model.Network) bool { return a.Link == n.Link })
		if e.Presumed {
			f.evidence = append(f.evidence, "that is the range of --cluster-cidr or the default, as only a member knows its cluster's")
			f.cure = "Renumber that network, or found the cluster with another --cluster-cidr. If it has another already, give that to 'twill doctor'."
		}
		if flannel.IsLink(n.Link) {
			f.cure = fmt.Sprintf("That link is flannel's. To replace a flannel that runs, start with 'twill migrate plan'. If it has gone, run ip link delete %s, and recreate the pods that were on it.", shellWord(n.Link))
		}
		v.add(f)
	}
}
