package cli

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/survey"
)

// doctorTime leaves half a second of the ten that are promised.
const doctorTime = 9500 * time.Millisecond

type doctor struct {
	*target
	cmd     *cobra.Command
	cluster bool
	saved   string
	ignored []diagnose.Code
	idle    *idleFlags
	// bundle is where to save one, and exams are kept for it.
	bundle string
	exams  []diagnose.Exam
}

func newDoctorCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use: "doctor", Short: "Test this node or the whole cluster, and say what is wrong and how to fix it", Args: takes(0, 1),
		Long: `Test this node or the whole cluster, and say what is wrong and how to fix it.

It ends within 10 s, with the status 1 if it has found a fault. It also works while twill is
not running, and before this machine has joined.`,
		Example: "  twill doctor\n  twill doctor --cluster -o json\n  twill doctor --server https://203.0.113.7:7350",
	}
	d := &doctor{target: addTargetFlags(cmd, g), cmd: cmd}
	flags := cmd.Flags()
	flags.BoolVar(&d.cluster, "cluster", false, "test every node; it works on a server, and is the default through Kubernetes")
	flags.Var(list(&d.ignored, "code", parseCode), "ignore", "leave out the findings with this code; can be repeated")
	flags.Var(single(&d.bundle, "file", parsePath), "bundle", "also save the report and what it rests on, with no key or token, to show to others")
	flags.Lookup("bundle").NoOptDefVal = bundleByTime
	flags.Var(single(&d.saved, "file", parsePath), "nodes", "examine the saved output of 'kubectl get nodes -o yaml', of a flannel or Calico cluster; - is standard input")
	d.idle = addIdleFlags(flags)
	return reporting(cmd, d.run, printReport)
}

func parseCode(text string) (diagnose.Code, error) {
	code := diagnose.Code(strings.ToLower(text))
	if !slices.Contains(diagnose.Codes(), code) && !slices.Contains(survey.Codes(), code) {
		return "", errors.New("no finding has that code: write it as the report does, such as hard-nat")
	}
	return code, nil
}

func (d *doctor) run(ctx context.Context, args []string) (diagnose.Report, error) {
	if len(args) > 0 && d.bundle != bundleByTime {
		return diagnose.Report{}, errors.New("'twill doctor' takes no argument: name a node with --node")
	} else if len(args) > 0 { // the flag's value may be left out, so it has not taken this
		d.bundle = args[0]
	}
	if d.cluster && d.node != "" {
		return diagnose.Report{}, errors.New("--cluster tests every node, and --node one: use one")
	}
	if d.bundle == "" {
		report, err := d.examine(ctx)
		return report.Without(d.ignored), err
	}
	gathered := make(chan []bundleFile, 1)
	go func() { gathered <- d.gatherForBundle(ctx) }()
	report, err := d.examine(ctx)
	if err == nil {
		err = d.saveBundle(report, <-gathered)
	}
	return report.Without(d.ignored), err
}

func (d *doctor) examine(ctx context.Context) (diagnose.Report, error) {
	if d.saved != "" {
		if d.cluster || d.node != "" {
			return diagnose.Report{}, errors.New("--nodes examines a file, and --cluster and --node a running twill: use one")
		}
		return surveyFile(ctx, input(d.saved), d.cmd.InOrStdin())
	}
	q, what, ask := admin.Question{Topic: admin.AboutHealth, KeepExams: d.bundle != ""}, "Testing", d.ask
	if d.cluster || d.node == "" && !d.isHere() {
		q.Topic, what = admin.AboutCluster, "Every node is testing"
	}
	if d.idle != nil && d.node == "" && !d.usesKubernetes(d.cluster) { // a map has no use for this host alone
		ask = d.examineHere
	}
	defer showProgress(d.cmd, what+" servers, paths, pods, Services and DNS")()
	ctx, cancel := context.WithTimeout(ctx, doctorTime)
	defer cancel()
	answer, err := ask(ctx, q)
	if err != nil {
		return reportUnanswered(ctx, d.target, err)
	}
	d.exams = answer.Exams
	return *answer.Report, nil
}
