package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/twillnet/twill/internal/config"
	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/kube/kubeapi"
	"github.com/twillnet/twill/internal/migrate"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/wake"
)

func newMigrateCommand() *cobra.Command {
	plan := migrationStep(&cobra.Command{Use: "plan", Short: "Say what replacing flannel will do and how far it is, and refuse what is not safe"}, readsOnly,
		func(f migrate.Facts, _ []model.NodeName) (migrate.Report, error) { return migrate.Plan(f), nil })
	plan.Long = plan.Short + ".\n\nIt only reads, and prints the commands that remain. Its status is 1 if it refuses."
	return group("migrate", "Replace flannel on a running cluster", plan,
		migrationStep(&cobra.Command{Use: "switch NODE...", Short: "Give nodes' traffic and new pods to twill", Example: "  twill migrate switch home\n  twill migrate switch --all"}, movesSome, migrate.Switch),
		migrationStep(&cobra.Command{Use: "undo NODE...", Short: "Give nodes back to flannel"}, movesSome, migrate.Undo),
		migrationStep(&cobra.Command{Use: "finish", Short: "Remove flannel's links and rules, once all nodes are switched and it has stopped"}, movesAll,
			func(f migrate.Facts, _ []model.NodeName) (migrate.Report, error) { return migrate.Finish(f), nil }))
}

// reach is which Nodes a step changes.
type reach int

const (
	readsOnly reach = iota
	movesSome
	movesAll
)

// migration is one run of a step.
type migration struct {
	clusterFlags
	netConf     string
	all, dryRun bool
	timeout     time.Duration
}

// migrationResult is a report, and what came of it.
type migrationResult struct {
	migrate.Report
	// Applied is false after a refusal, and for a dry run.
	Applied bool `json:"applied"`
	// Pending are the nodes whose agents had not followed in time.
	Pending []model.NodeName `json:"pending,omitempty"`
}

func migrationStep(cmd *cobra.Command, reach reach, judge func(migrate.Facts, []model.NodeName) (migrate.Report, error)) *cobra.Command {
	m := migration{dryRun: reach == readsOnly, timeout: time.Minute}
	flags := cmd.Flags()
	addClusterFlags(flags, &m.clusterFlags, "the cluster (default: as kubectl does)")
	flags.Var(single(&m.netConf, "file", parsePath), "net-conf", "flannel's net-conf.json (default: the one in its ConfigMap)")
	if reach != readsOnly {
		flags.BoolVar(&m.dryRun, "dry-run", false, "say what would happen, and change nothing")
		flags.Var(single(&m.timeout, "duration", parseDuration), "timeout", "how long to wait for the nodes' agents")
	}
	if cmd.Args = takes(0, 0); reach == movesSome {
		cmd.Args = cobra.ArbitraryArgs
		flags.BoolVar(&m.all, "all", false, "every node that it applies to")
	}
	return reporting(cmd, func(ctx context.Context, args []string) (result migrationResult, _ error) {
		if reach == movesSome && m.all == (len(args) > 0) {
			return result, fmt.Errorf("name the nodes, or give --all alone: see '%s --help'", cmd.CommandPath())
		}
		names := make([]model.NodeName, len(args))
		for i, arg := range args {
			var err error
			if names[i], err = model.ParseNodeName(strings.TrimPrefix(arg, "node/")); err != nil {
				return result, err
			}
		}
		client, facts, err := m.read(ctx)
		if err == nil {
			result.Report, err = judge(facts, names)
		}
		if err != nil || m.dryRun || len(result.Refusals) > 0 {
			return result, err
		}
		return result, m.apply(ctx, client, &result)
	}, printMigration)
}

func (m migration) read(ctx context.Context) (client *kubeapi.Client, facts migrate.Facts, err error) {
	var netConf string
	if m.netConf != "" {
		if netConf, err = config.ReadText(m.netConf, flannel.MaxNetConfSize); err != nil {
			return nil, facts, err
		}
	}
	if client, _, err = kubeapi.AsKubectl(m.kubeconfig, m.kubeContext); err != nil {
		return nil, facts, err
	}
	if facts, err = client.MigrationFacts(ctx); err != nil {
		return nil, facts, fmt.Errorf("%w: give --kubeconfig an administrator's, with which kubectl works", err)
	}
	if m.netConf != "" {
		facts.NetConf, facts.NetConfSource = netConf, m.netConf
	}
	return client, facts, nil
}

// apply labels the Nodes, and waits until their agents have followed.
func (m migration) apply(ctx context.Context, client *kubeapi.Client, result *migrationResult) error {
	wanted := map[model.NodeName]model.Stage{}
	for _, move := range result.Moves {
		if err := client.Move(ctx, move); err != nil {
			return fmt.Errorf("%w: %d of %d nodes are done, and the command can be repeated", err, len(wanted), len(result.Moves))
		}
		wanted[move.Node] = move.To
	}
	result.Applied = true
	for deadline := time.Now().Add(m.timeout); ; wake.Sleep(ctx, 250*time.Millisecond, nil) {
		nodes, err := client.MigrationNodes(ctx)
		if err != nil {
			return fmt.Errorf("the Nodes are labelled, but whether their agents have followed is unknown: %w", err)
		}
		result.Nodes, result.Pending = migrate.Describe(nodes), nil
		for _, n := range nodes {
			if stage, moved := wanted[n.Name]; moved && n.Agent != nil && !n.Reached(stage) {
				result.Pending = append(result.Pending, n.Name)
			}
		}
		if len(result.Pending) == 0 || time.Now().After(deadline) {
			return nil
		}
	}
}

func printMigration(p *printer, r migrationResult) {
	p.row("NODE", "RANGE", "FLANNEL", "TWILL", "FLANNEL'S PODS", "FROM FLANNEL'S ANNOTATIONS")
	for _, n := range r.Nodes {
		var flags []string
		for _, name := range slices.Sorted(maps.Keys(n.Flags)) {
			flags = append(flags, "--"+name+" "+n.Flags[name])
		}
		pods := either(n.Migration == model.Migration{}, "", strconv.Itoa(n.Migration.FlannelPods))
		p.row(string(n.Name), joined(n.PodCIDRs), n.Backend, string(n.Migration.Stage), pods, strings.Join(flags, " "))
	}
	p.line("")
	for _, refusal := range r.Refusals {
		p.line("Refused (%s): %s.\n  %s", refusal.Code, refusal.Why, refusal.Cure)
	}
	for _, move := range r.Moves {
		if !slices.Contains(r.Pending, move.Node) {
			p.line("%s %s %s.", move.Node, either(r.Applied, "is now", "would be"), either(move.To == model.StageStandby, "on standby", string(move.To)))
		}
	}
	for _, effect := range r.Effects {
		p.line("- %s", effect)
	}
	for i, next := range r.Next {
		if i == 0 {
			p.line("\nNext:")
		}
		p.line("  %s", next)
	}
	for _, warning := range r.Warnings {
		p.warn("%s", warning)
	}
	var refused, late error
	if len(r.Refusals) > 0 {
		refused = errors.New("that is not safe, and nothing was changed")
	}
	if len(r.Pending) > 0 {
		late = fmt.Errorf("the Nodes are labelled, but %d of their agents have not followed yet: see 'twill doctor --node %s'", len(r.Pending), r.Pending[0])
	}
	p.failure = cmp.Or(refused, late)
}
