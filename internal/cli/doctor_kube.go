package cli

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/kube/inquiries"
	"github.com/twillnet/twill/internal/kube/manifest"
	"github.com/twillnet/twill/internal/model"
)

// reportUnanswered says what Kubernetes alone can tell, where a question has reached no twill server. Other errors pass.
func reportUnanswered(ctx context.Context, t *target, cause error) (diagnose.Report, error) {
	if errors.Is(cause, inquiries.ErrNoServer) {
		return reportNoServer(ctx, t)
	}
	// A survey says why the API server is out of reach, but is no substitute for a test of one node.
	unreachable := errors.Is(cause, inquiries.ErrUnreachable)
	standsIn := t.node == "" && (errors.Is(cause, inquiries.ErrNotInstalled) || errors.Is(cause, inquiries.ErrForbidden))
	if ctx.Err() != nil || !unreachable && !standsIn {
		return diagnose.Report{}, cause
	}
	report, err := surveyCluster(ctx, t.kubeconfig, t.kubeContext)
	if err == nil && unreachable && len(report.Findings) == 0 && (len(report.Nodes) == 0 || t.node != "") {
		return diagnose.Report{}, cause // a failing API server must not pass for a healthy cluster
	}
	report.Unknown = append(report.Unknown, diagnose.Unknown{Check: "twill's own tests", Nodes: []model.NodeName{}, Why: model.OneLine(cause.Error())})
	return report, err
}

func reportNoServer(ctx context.Context, t *target) (diagnose.Report, error) {
	client, err := t.kubernetes()
	if err != nil {
		return diagnose.Report{}, err
	}
	nodes := []model.NodeName{t.node}
	var listing sync.WaitGroup
	if t.node == "" {
		listing.Go(func() { nodes, _ = client.Nodes(ctx) }) // the finding stands without their names
	}
	pods, err := client.ServerPods(ctx, manifest.Defaults().Namespace)
	listing.Wait()

	evidence := []string{fmt.Sprintf("the API server took the question, and no twill server claimed it within %v", client.Patience.Claim)}
	for _, pod := range pods {
		evidence = append(evidence, fmt.Sprintf("the pod %s/%s on %s: %s", pod.Namespace, pod.Name, either(pod.Node != "", string(pod.Node), "no node"), pod.State))
	}
	if err == nil && len(pods) == 0 {
		evidence = append(evidence, "there is no server pod: twill runs on the hosts, no node matches --server-selector, or only the gateway is installed")
	}
	report := diagnose.Unanswered(nodes, evidence)
	if err != nil {
		report.Unknown = append(report.Unknown, diagnose.Unknown{Check: "the servers' pods", Nodes: []model.NodeName{}, Why: err.Error()})
	}
	return report, nil
}
