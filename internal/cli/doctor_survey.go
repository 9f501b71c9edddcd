package cli

import (
	"context"
	"fmt"
	"io"

	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/kube/preflight"
	"github.com/twillnet/twill/internal/survey"
)

// surveyFile examines saved Nodes.
func surveyFile(ctx context.Context, file input, stdin io.Reader) (diagnose.Report, error) {
	text, err := file.read(ctx, stdin, preflight.MaxFileSize)
	if err != nil {
		return diagnose.Report{}, err
	}
	facts, err := preflight.Parse(ctx, text)
	if err != nil {
		return diagnose.Report{}, fmt.Errorf("%s: %w", file, err)
	}
	return survey.Examine(facts), nil
}

// surveyCluster examines a cluster that does not run twill, and changes nothing in it.
func surveyCluster(ctx context.Context, kubeconfig, kubeContext string) (diagnose.Report, error) {
	facts, err := preflight.Read(ctx, kubeconfig, kubeContext)
	if err != nil {
		return diagnose.Report{}, err
	}
	return survey.Examine(facts), nil
}
