package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/twillnet/twill/internal/ipam"
	"github.com/twillnet/twill/internal/kube/kubeapi"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/registry"
)

const (
	// awayAfter is longer than an agent takes to be upgraded, or to find another server.
	awayAfter = 30 * time.Second
	// A node's TwillNode is written at most once in writeInterval. If only its counts
	// have changed, then once in countInterval, and countShare for each Node.
	writeInterval = time.Second
	countInterval = 10 * time.Second
	countShare    = 20 * time.Millisecond
	// reasonPrefix marks a condition as twill's.
	reasonPrefix    = "Twill"
	reasonNotJoined = reasonPrefix + "NotJoined"
)

// reporter writes the TwillNodes, the Nodes' NetworkUnavailable and their Events.
type reporter struct {
	*follower
	// since is when it could first have written.
	since time.Time

	mu    sync.Mutex
	notes map[model.NodeName]*notes
}

// notes are kept for each Node.
type notes struct {
	// refusal is guarded by the reporter's mu.
	refusal, toldRefusal string
	// written stands in for the mirror until that has caught up.
	written                kubeapi.NodeStatus
	writtenAt, conditionAt time.Time
	events                 *rate.Limiter
}

func (r *reporter) notesOn(name model.NodeName) *notes {
	if r.notes[name] == nil {
		r.notes[name] = &notes{events: rate.NewLimiter(rate.Every(time.Minute), 20)}
	}
	return r.notes[name]
}

func (f *follower) noteRefusal(name model.NodeName, err error) {
	r := &f.reporter
	r.mu.Lock()
	defer r.mu.Unlock()
	r.notesOn(name).refusal = err.Error()
	f.nudge()
}

// account is what is to be said of one Node. Each part is zero where nothing is.
type account struct {
	status    *kubeapi.NodeStatus
	condition kubeapi.Condition
	events    []kubeapi.Event
}

func (r *reporter) pass(ctx context.Context, client *kubeapi.Client, nodes map[model.NodeName]kubeapi.Node,
	mirror *kubeapi.Mirror[kubeapi.NodeStatus], verdicts map[model.NodeName]ipam.Verdict,
) error {
	statuses, haveStatuses := mirror.All()
	var group errgroup.Group
	group.SetLimit(writers)
	for name := range statuses {
		if _, member := r.registry.Named(name); !member && r.hasLeft(name, statuses[name]) {
			group.Go(func() error { return client.DeleteStatus(ctx, name) })
		}
	}
	r.mu.Lock()
	maps.DeleteFunc(r.notes, func(name model.NodeName, _ *notes) bool { return nodes[name].UID == "" })
	r.mu.Unlock()
	servers := slices.DeleteFunc(r.registry.Directory(), func(s model.Server) bool { return nodes[s.Name].Lost })
	for name, node := range nodes {
		r.mu.Lock()
		n := r.notesOn(name)
		member, isMember := r.registry.Named(name)
		if isMember {
			n.refusal = ""
		}
		refusal := n.refusal
		r.mu.Unlock()

		old := statuses[name]
		if time.Since(n.writtenAt) < writeInterval {
			old = n.written
		}
		var a account
		if isMember {
			a = r.ofMember(member, old, verdicts[name], servers)
		} else {
			a = r.ofStranger(node, refusal, n)
		}
		if r.stageOf(node) == model.StageStandby {
			a.condition = standbyCondition(node)
		}
		if a.status != nil && (!haveStatuses || !isDue(old, *a.status, time.Since(n.writtenAt), len(nodes))) {
			a.status, a.events = nil, nil
		}
		if a.condition == node.Network || time.Since(n.conditionAt) < writeInterval {
			a.condition = kubeapi.Condition{}
		}
		if a.status != nil || a.condition.Reason != "" || a.events != nil {
			group.Go(func() error { return write(ctx, client, node, a, n) })
		}
	}
	return group.Wait()
}

// hasLeft tells a node that has gone from one that this server has yet to hear of.
func (r *reporter) hasLeft(name model.NodeName, status kubeapi.NodeStatus) bool {
	_, departed := r.registry.Departed(name)
	return status.Server == r.name || departed && !isListed(status.Server, r.registry.Directory())
}

func isListed(name model.NodeName, servers []model.Server) bool {
	return slices.ContainsFunc(servers, func(s model.Server) bool { return s.Name == name })
}

func isDue(old, now kubeapi.NodeStatus, since time.Duration, nodes int) bool {
	if reflect.DeepEqual(old, now) {
		return false
	}
	if old.Direct, old.Relayed, old.Down = now.Direct, now.Relayed, now.Down; reflect.DeepEqual(old, now) {
		return since >= countInterval+time.Duration(nodes)*countShare
	}
	return since >= writeInterval
}

func write(ctx context.Context, client *kubeapi.Client, node kubeapi.Node, a account, n *notes) error {
	var errs []error
	if a.condition.Reason != "" {
		errs, n.conditionAt = append(errs, client.SetNetwork(ctx, node, a.condition)), time.Now()
	}
	if a.status != nil {
		if err := client.SetStatus(ctx, node, *a.status); err != nil {
			return fmt.Errorf("write the TwillNode %s: %w", node.Name, err)
		}
		n.written, n.writtenAt = *a.status, time.Now()
	}
	for _, e := range a.events {
		if n.events.Allow() {
			errs = append(errs, client.Tell(ctx, node, e))
		}
	}
	return errors.Join(errs...)
}

// ofStranger leaves alone a Node that another network serves.
func (r *reporter) ofStranger(node kubeapi.Node, refusal string, n *notes) (a account) {
	if refusal != n.toldRefusal && refusal != "" {
		a.events = []kubeapi.Event{{Warning: true, Reason: "JoinRefused", Message: "twill: " + refusal}}
	}
	n.toldRefusal = refusal
	overdue := min(time.Since(node.Created), time.Since(r.since)) > awayAfter
	ours := node.Network == kubeapi.Condition{} || strings.HasPrefix(node.Network.Reason, reasonPrefix)
	// Another server may know better why.
	if (refusal != "" || overdue) && ours && node.Network.Reason != reasonNotJoined {
		cure := "see its log on this node, and its --node-name"
		if node.Windows {
			cure = "see its pod of the DaemonSet twill-agent-windows, which needs an image for Windows, or else its service on this node"
		}
		a.condition = kubeapi.Condition{Unavailable: true, Reason: reasonNotJoined, Message: cmp.Or(refusal, "no twill agent has joined under this name: "+cure)}
	}
	return a
}

func (r *reporter) ofMember(member registry.Node, old kubeapi.NodeStatus, verdict ipam.Verdict, servers []model.Server) (a account) {
	state := r.hub.state(member.ID())
	now := kubeapi.NodeStatus{
		Server: r.name, Version: member.Profile.Version, Addresses: member.View().Addresses, Blocks: member.Blocks, Carried: member.Kube.Internal,
		Engine: old.Engine, NAT: cmp.Or(state.presence.NAT, old.NAT), Endpoint: cmp.Or(publicEndpoint(state.presence), old.Endpoint),
	}
	switch report := state.report; {
	case report != nil:
		now.Connected, now.Ready, now.Engine, now.Problems = true, report.Ready, report.Engine, slices.Clone(report.Problems)
		now.Direct, now.Relayed, now.Down, now.Migration = report.Direct, report.Relayed, report.Down, report.Migration
		a.condition = kubeapi.Condition{Reason: reasonPrefix + "IsUp", Message: "twill is running on this node"}
		if !report.Ready {
			a.condition = kubeapi.Condition{Unavailable: true, Reason: reasonPrefix + "NotReady", Message: "twill cannot set up this node: see 'kubectl describe twillnode " + string(member.Name) + "'"}
		}
	case state.connected, time.Since(state.left) < awayAfter, old.Server != r.name && isListed(old.Server, servers):
		return a // it is another server's to report on, or may soon be
	default:
		a.condition = kubeapi.Condition{Unavailable: true, Reason: reasonPrefix + "AgentAway", Message: "twill's agent has no session with a server: see its log on this node"}
	}
	claim := claimProblem(verdict)
	if claim != "" {
		now.Problems = append(now.Problems, claim)
	}
	a.status, a.events = &now, changesBetween(old, now, claim)
	return a
}

// publicEndpoint prefers what the internet sees, as a server on the node's own network sees a private address.
func publicEndpoint(p model.Presence) netip.AddrPort {
	options := []netip.AddrPort{p.Seen}
	for _, origin := range []model.Origin{model.OriginObserved, model.OriginLocal, model.OriginMapped, model.OriginAdvertised} {
		for _, c := range p.Candidates {
			if c.Origin == origin {
				options = append(options, c.Addr)
			}
		}
	}
	for _, is4 := range []bool{true, false} {
		if i := slices.IndexFunc(options, func(a netip.AddrPort) bool { return a.Addr().Is4() == is4 && model.IsPublic(a.Addr()) }); i >= 0 {
			return options[i]
		}
	}
	return p.Endpoint()
}

func claimProblem(v ipam.Verdict) string {
	const cure = "so logs, exec and metrics may not reach this node: give its kubelet another --node-ip, such as the mesh address where twill runs on the host"
	switch {
	case v.Shared.IsValid():
		return fmt.Sprintf("its InternalIP %s is also that of the Node %s, %s", v.Shared, v.Rival, cure)
	case v.Usurped.IsValid():
		return fmt.Sprintf("its InternalIP %s is also a server's, %s (if it is that server, label it node-role.kubernetes.io/control-plane)", v.Usurped, cure)
	}
	return ""
}

func changesBetween(old, now kubeapi.NodeStatus, claim string) (events []kubeapi.Event) {
	tell := func(warning bool, reason, format string, args ...any) {
		events = append(events, kubeapi.Event{Warning: warning, Reason: reason, Message: "twill: " + fmt.Sprintf(format, args...)})
	}
	switch {
	case old.Server == "" && now.Connected:
		tell(false, "Joined", "the node has joined, with the blocks %s", commaList(now.Blocks))
	case old.Connected && !now.Connected:
		tell(true, "AgentAway", "the agent has had no session with a server for %s", awayAfter)
	case !old.Connected && now.Connected:
		tell(false, "AgentBack", "the agent has a session again")
	}
	if before, after := old.Endpoint.Addr(), now.Endpoint.Addr(); before != after && before.Is4() == after.Is4() && model.IsPublic(before) && model.IsPublic(after) {
		tell(false, "PublicAddressChanged", "the node's public address has changed from %s to %s", before, after)
	}
	for _, problem := range now.Problems {
		switch {
		case slices.Contains(old.Problems, problem):
		case problem == claim:
			tell(true, "SharedInternalIP", "%s", problem)
		default:
			tell(true, "Problem", "%s", problem)
		}
	}
	return events
}
