package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/twillnet/twill/internal/model"
)

// This file judges the way from nodes to servers, and what a server knows.

const (
	// maxSkew is far above what the measure can be off by, and below what certificates and tokens bear.
	maxSkew = 30 * time.Second
	// minTakeovers is more than a machine makes whose address changes, or whose agent crashes.
	minTakeovers = 4
)

func (v *verdict) judgeCluster(c Cluster) {
	v.takeProblems(c.Server, c.Problems, 0)
	if len(c.FullRanges) > 0 {
		v.add(fault{code: RangeFull, evidence: lines("every block is taken in %s", strings.Join(c.FullRanges, ", "))})
	}
	for _, s := range c.Strangers {
		if s.Why == "" {
			v.miss(s.Name, "everything", "Kubernetes has the Node, and its agent has not joined yet")
			continue
		}
		v.add(fault{
			code: NotJoined, at: s.Name, evidence: lines("%s: %s", s.Name, s.Why),
			cure: "Check that its agent runs, and that the servers' TCP port, by default 7350, is open to it. 'twill doctor' on that machine says more.",
		})
	}
	holders := map[netip.Addr][]model.NodeName{}
	for _, m := range c.Members {
		for _, addr := range m.InternalIPs {
			holders[addr] = append(holders[addr], m.Name)
		}
		if m.Takeovers >= minTakeovers {
			v.add(fault{code: DuplicateIdentity, at: m.Name, evidence: lines("sessions with the key of %s have ousted each other at least %d times in a minute", m.Name, m.Takeovers)})
		}
		if !m.Connected && !v.examined[m.Name] {
			v.add(fault{code: NodeOffline, at: m.Name, evidence: lines("%s has not heard from %s for %v", c.Server, m.Name, m.Away.Round(time.Second))})
		}
		if m.Asked && !v.examined[m.Name] {
			v.miss(m.Name, "everything", m.Silence)
		}
	}
	for _, addr := range slices.SortedFunc(maps.Keys(holders), netip.Addr.Compare) {
		if names := holders[addr]; len(names) > 1 {
			for _, name := range names {
				v.add(fault{
					code: DuplicateAddress, at: name, evidence: lines("%s have the same InternalIP, %s, so the API server cannot tell their kubelets apart", NameSome(names), addr),
					cure: "Give each kubelet its own --node-ip. Where twill runs as a service, the node's mesh address will do.",
				})
			}
		}
	}
}

func (v *verdict) judgeServers(e Exam) {
	for _, s := range e.Servers {
		f := fault{at: e.Node, evidence: lines("%s to %s: %s", e.Node, strings.TrimSpace(string(s.Name)+" "+s.Address), s.Failure)}
		switch s.Reach {
		case ReachUnresolved:
			f.code = ServerUnresolved
		case ReachUnroutable:
			f.code = NoNetwork
		case ReachProxy:
			f.code = ProxyFailing
		case ReachClosed:
			// One that reaches other servers, where nobody reaches this one, is not to blame.
			if f.code = ServerPortClosed; !v.connected[s.name()] && slices.ContainsFunc(e.Servers, func(other ServerTrial) bool { return other.Reach == ReachOpen }) {
				f.code, f.at = ServerDown, s.name()
			}
			f.cure = fmt.Sprintf("Check that twill runs on the server, and open TCP port %d to it in its firewall or security group, and on the way.", s.Port)
		case ReachForeign:
			f.code = ServerForeign
		default:
			v.judgeUDP(e, s)
			continue
		}
		v.add(f)
	}
}

func (s ServerTrial) name() model.NodeName { return cmp.Or(s.Name, model.NodeName(s.Address)) }

func serverUDPCure(port uint16) string {
	return fmt.Sprintf("Open UDP port %d to the server, in its firewall or security group, and in any port forward. If it is open, the nodes' own sites block it.", port)
}

func nodeUDPCure(nodePort, serverPort uint16) string {
	return fmt.Sprintf("In the firewalls of the node and its site, let UDP out from port %d to any address and port, and the answers in. On the server, open UDP port %d.", nodePort, serverPort)
}

// judgeUDP blames the server only where this node's UDP is shown to get out, and no other's gets in.
func (v *verdict) judgeUDP(e Exam, s ServerTrial) {
	if s.UDP == nil || s.UDP.FromNodePort {
		return
	}
	evidence := lines("%s reaches %s by TCP, and gets no answer from its UDP port %d", e.Node, s.Address, s.UDP.Port)
	getsOut := s.UDP.AtSecondPort || slices.ContainsFunc(e.Servers, func(other ServerTrial) bool { return other.UDP != nil && other.UDP.FromNodePort }) ||
		slices.ContainsFunc(e.Peers, func(p PeerTrial) bool { return p.Kind == model.PathDirect && model.IsPublic(p.Endpoint.Addr()) })
	switch {
	case s.UDP.FromAnyPort:
		evidence = append(evidence, fmt.Sprintf("%s does get one when it sends from another port than %d", e.Node, e.Port))
	case v.heard[s.name()]:
		evidence = append(evidence, "other nodes do get one")
	case getsOut:
		evidence = append(evidence, fmt.Sprintf("%s does get answers by UDP from elsewhere", e.Node))
		v.add(fault{code: ServerUDPClosed, at: s.name(), evidence: evidence, cure: serverUDPCure(s.UDP.Port)})
		return
	}
	v.add(fault{code: UDPBlocked, at: e.Node, evidence: evidence, cure: nodeUDPCure(e.Port, s.UDP.Port)})
}

type sighting struct {
	node model.NodeName
	ServerTrial
}

// byServer lists how the nodes that keep says yes to have found each server.
func byServer(exams []Exam, keep func(ServerTrial) bool) (servers [][]sighting) {
	seen := map[model.NodeName][]sighting{}
	for _, e := range exams {
		for _, s := range e.Servers {
			if keep(s) {
				seen[s.name()] = append(seen[s.name()], sighting{e.Node, s})
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(seen)) {
		servers = append(servers, seen[name])
	}
	return servers
}

// judgeServersUDP blames a server that several nodes try and none reaches.
func (v *verdict) judgeServersUDP(exams []Exam) {
	for _, seen := range byServer(exams, func(s ServerTrial) bool { return s.UDP != nil }) {
		if s := seen[0]; len(seen) > 1 && !v.heard[s.name()] {
			v.add(fault{code: ServerUDPClosed, at: s.name(), evidence: lines("none of %d nodes gets an answer from its UDP port %d", len(seen), s.UDP.Port), cure: serverUDPCure(s.UDP.Port)})
		}
	}
}

// judgeClocks blames a server whose clock several nodes agree against, with none for it.
func (v *verdict) judgeClocks(exams []Exam) {
	for _, seen := range byServer(exams, func(s ServerTrial) bool { return s.Ahead != nil }) {
		others := slices.DeleteFunc(slices.Clone(seen), func(s sighting) bool { return s.node == s.Name })
		outvoted := len(others) > 1 && !slices.ContainsFunc(others, func(s sighting) bool {
			return s.Ahead.Abs() <= maxSkew || (*s.Ahead-*others[0].Ahead).Abs() > maxSkew
		})
		for _, s := range others {
			if s.Ahead.Abs() <= maxSkew {
				continue
			}
			f, way := fault{code: ClockWrong, at: s.node}, "ahead"
			if *s.Ahead < 0 {
				way = "behind"
			}
			f.evidence = lines("by the clock of %s, that of %s is %s %s", s.name(), s.node, roughly(s.Ahead.Abs()), way)
			if outvoted {
				f.at = s.name()
			}
			v.add(f)
		}
	}
}

func roughly(d time.Duration) string {
	const day = 24 * time.Hour
	if d >= 2*day {
		return fmt.Sprintf("%d days", d/day)
	}
	return d.Round(time.Second).String()
}
