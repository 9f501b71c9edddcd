package cli

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"strings"

	"github.com/spf13/cobra"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/explain"
	"github.com/twillnet/twill/internal/kube/kubeapi"
	"github.com/twillnet/twill/internal/kube/manifest"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/policy"
)

func newExplainCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use: "explain SOURCE DESTINATION:PORT[/PROTOCOL]", Short: "Say whether NetworkPolicies allow some traffic, and why", Args: takes(2, 2),
		Long: `Say whether NetworkPolicies allow some traffic, and why.

Each end is NAMESPACE/POD, POD, node/NAME or an address. The port is a number or a container
port's name. It asks the twill server on this host, or else the cluster that kubectl would.`,
		Example: "  twill explain shop/web shop/db:5432\n  twill explain shop/web 203.0.113.53:53/udp",
	}
	var cluster clusterFlags
	var namespace string
	flags := cmd.Flags()
	flags.VarP(single(&namespace, "name", manifest.ParseNamespace), "namespace", "n", "the namespace of a pod that is named without one (default: the context's)")
	addClusterFlags(flags, &cluster, "ask this cluster, and not a twill server")
	return reporting(cmd, func(ctx context.Context, args []string) (admin.Explanation, error) {
		t, err := parseTraffic(args[0], args[1])
		if err != nil {
			return admin.Explanation{}, err
		}
		if _, err := g.client().Nodes(ctx); err == nil && cluster == (clusterFlags{}) && !onLaptop(cmd) {
			t.Namespace = cmp.Or(namespace, "default")
			return g.client().Explain(ctx, t)
		}
		client, usual, err := kubeapi.AsKubectl(cluster.kubeconfig, cluster.kubeContext)
		if err != nil {
			return admin.Explanation{}, fmt.Errorf("%w, or run this as root on a twill server", err)
		}
		t.Namespace = cmp.Or(namespace, usual)
		return explain.Traffic(ctx, client, t, client.ServiceRanges(ctx))
	}, printExplanation)
}

func parseTraffic(source, destination string) (t admin.Traffic, err error) {
	t.Source = strings.Trim(strings.ToLower(strings.TrimSpace(source)), "[]")
	t.Destination, t.Port, err = net.SplitHostPort(strings.ToLower(strings.TrimSpace(destination)))
	if err != nil || t.Port == "" {
		return t, fmt.Errorf("%.80q is no destination with a port: write one such as shop/db:5432, 203.0.113.53:53/udp or [2001:db8::1]:443", destination)
	}
	if port, protocol, found := strings.Cut(t.Port, "/"); found {
		if t.Protocol, err = model.ParseProtocol(protocol); err != nil {
			return t, fmt.Errorf("%.40q is %w", protocol, err)
		}
		t.Port = port
	}
	return t, nil
}

func printExplanation(p *printer, e admin.Explanation) {
	for i, passage := range e.Families {
		if i > 0 {
			p.line("")
		}
		p.line("%s: %s to %s, %s port %d, from %v to %v", either(passage.Allowed, "Allowed", "Denied"), e.Source, e.Destination, e.Protocol, e.Port, passage.From, passage.To)
		p.row("  Egress:", describeVerdict(passage.Egress, policy.Egress, e.Source))
		p.row("  Ingress:", describeVerdict(passage.Ingress, policy.Ingress, e.Destination))
	}
	for _, warning := range e.Warnings {
		p.warn("%s", warning)
	}
}

func describeVerdict(v policy.Verdict, direction policy.Direction, end string) string {
	side := strings.ToLower(string(direction))
	switch v.Ground {
	case policy.NoPod:
		return fmt.Sprintf("allowed, as %s is not on the pod network", end)
	case policy.NotIsolated:
		return fmt.Sprintf("allowed, as no policy selects %s for %s", end, side)
	case policy.Itself:
		return "allowed, as a pod always reaches itself"
	case policy.OwnNode:
		return "allowed, as a node always reaches its own pods"
	case policy.ByRule:
		var rules []string
		for _, r := range v.AllowedBy {
			rules = append(rules, fmt.Sprintf("%v (%s[%d])", r.Policy, side, r.Index))
		}
		return "allowed by " + strings.Join(rules, ", ")
	}
	return fmt.Sprintf("denied for want of an %s rule for this %s and port, in a policy that selects %s: those are %s",
		side, either(direction == policy.Ingress, "source", "destination"), end, strings.ReplaceAll(joined(v.IsolatedBy), ",", ", "))
}

func printPolicy(p *printer, report *admin.Policy) {
	if report == nil || len(report.Pods) == 0 {
		return
	}
	side := func(i *admin.Isolation) string {
		if i == nil {
			return "open"
		}
		return fmt.Sprint(i.Dropped, " dropped")
	}
	p.line("")
	p.row("ISOLATED POD", "ADDRESSES", "INGRESS", "EGRESS", "WHY")
	for _, pod := range report.Pods {
		p.row(pod.Pod.String(), joined(pod.Addresses), side(pod.Ingress), side(pod.Egress), either(pod.Unknown, "no server has told of it, so it is closed", "its policies"))
	}
}
