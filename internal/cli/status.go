package cli

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/model"
)

func newStatusCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{Use: "status", Short: "Show this node, and its path to each peer", Args: takes(0, 0)}
	t := addTargetFlags(cmd, g)
	return reporting(cmd, func(ctx context.Context, _ []string) (admin.Status, error) { return t.status(ctx) }, printStatus)
}

func printStatus(p *printer, s admin.Status) {
	if s.Node == "" {
		p.line("This server runs no agent. 'twill get nodes' lists the cluster's nodes.")
		for _, problem := range s.Problems {
			p.row("Problem:", problem)
		}
		return
	}
	p.row("Node:", fmt.Sprintf("%s (%s)", s.Node, either(s.Ready, "ready", "not ready")))
	if s.Ready {
		p.row("Addresses:", joined(s.Addresses))
		p.row("Blocks:", joined(s.Blocks))
		for _, b := range s.Closed {
			p.row("Closed:", fmt.Sprintf("%s, with %d pods: %s", b.Block, b.Pods, b.Why))
		}
		p.row("Pods:", strconv.Itoa(s.Pods))
		if m := s.Migration; m != (model.Migration{}) {
			p.row("Migration:", fmt.Sprintf("%s, with %d pods on flannel's bridge", cmp.Or(m.Stage, model.StageFinished), m.FlannelPods))
		}
		p.row("MTU:", strconv.Itoa(s.MTU))
		p.row("Engine:", s.Engine)
		p.row("Policies:", either(s.Policy != nil, "enforced", "not enforced"))
	}
	if s.Ready || len(s.Candidates) > 0 {
		var candidates []string
		for _, c := range s.Candidates {
			candidates = append(candidates, fmt.Sprintf("%s (%s)", c.Addr, c.Origin))
		}
		p.row("NAT:", cmp.Or(string(s.NAT), "unknown"))
		p.row("Candidates:", strings.Join(candidates, ", "))
	}
	if o := s.Overlay; o != nil {
		p.row("Overlay:", fmt.Sprintf("the HNS network %s at %v, with the source address %v for kube-proxy", o.Network, o.Address, o.SourceVIP))
		p.row("Carrier:", cmp.Or(string(o.Carrier), "none"))
	}
	if len(s.Lacks) > 0 {
		p.row("Windows lacks:", strings.Join(s.Lacks, ", "))
	}
	for _, server := range s.Servers {
		state := either(server.Connected, "connected", "not connected")
		if server.Primary && len(s.Servers) > 1 {
			state += ", gives the view"
		}
		if server.CutOff {
			state += ", cut off from its store"
		}
		if server.Error != "" && slices.ContainsFunc(s.Servers, func(other admin.ServerLink) bool { return other.Connected }) {
			state += ": " + server.Error // or else it is among the problems
		}
		p.row("Server:", strings.TrimSpace(fmt.Sprintf("%s %s (%s)", server.Name, server.Address, state)))
	}
	for _, r := range s.Relays {
		p.row("Relay:", fmt.Sprintf("%s (UDP %s%s)", r.Name, either(r.UDP, "up", "down"), either(r.Server, ", TLS "+either(r.TLS, "up", "down"), "")))
	}
	for _, port := range s.Balancer {
		p.row("Balancer:", joined(port.Listen)+either(len(port.Backends) == 0, " (no API server is known)", ""))
	}
	if len(s.Repairs) > 0 {
		var repairs []string
		for _, kind := range slices.Sorted(maps.Keys(s.Repairs)) {
			repairs = append(repairs, fmt.Sprintf("%s %d", kind, s.Repairs[kind]))
		}
		p.row("Repairs:", strings.Join(repairs, ", "))
	}
	for _, problem := range s.Problems {
		p.row("Problem:", problem)
	}
	printBackends(p, s.Balancer)
	printPolicy(p, s.Policy)
	if len(s.Peers) == 0 {
		return
	}
	p.line("")
	p.row("PEER", "ADDRESSES", "PATH", "ENDPOINT", "LINK", "DELAY", "MTU", "WHY")
	for _, peer := range s.Peers {
		p.row(string(peer.Name), joined(peer.Addresses), pathName(peer), endpoint(peer.Endpoint), peer.Link, delay(peer.DelayMS), strconv.Itoa(peer.MTU), peer.Reason)
	}
}

func pathName(peer admin.Peer) string {
	return string(peer.Path) + either(peer.Path == model.PathRelay, " ("+peer.Transport+")", "") + either(peer.Carrier != "", " via "+string(peer.Carrier), "")
}

func newPingCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{Use: "ping NODE", Short: "Probe every way to a peer, and say which is used and why", Args: takes(1, 1)}
	t := addTargetFlags(cmd, g)
	return reporting(cmd, func(ctx context.Context, args []string) (admin.PingResult, error) {
		name, err := model.ParseNodeName(args[0])
		if err != nil {
			return admin.PingResult{}, err
		}
		return t.ping(ctx, name)
	}, printPing)
}

func printPing(p *printer, r admin.PingResult) {
	p.row("PATH", "LINK", "FROM", "TO", "KIND", "DELAY", "RESULT")
	for _, a := range r.Candidates {
		result := cmp.Or(a.Failure, either(a.Chosen, "in use", "works"))
		p.row(string(a.Path), a.Link, endpoint(a.Source), cmp.Or(a.Relay, endpoint(a.Endpoint)), cmp.Or(a.Legs, string(a.Origin)), delay(a.DelayMS), result)
	}
	if r.Path == model.PathDown {
		p.failure = fmt.Errorf("%s is unreachable, as %s: check that twill runs there, and 'twill status' on both", r.Name, r.Reason)
		return
	}
	p.line("\n%s: %s via %s, MTU %d: %s", r.Name, pathName(r.Peer), cmp.Or(r.Relay, endpoint(r.Endpoint)), r.MTU, r.Reason)
}
