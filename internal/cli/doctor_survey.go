package cli

import (
	"context"
	"fmt"
	"io"

	"github.com/twillnet/twill/internal/config"
	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/kube/preflight"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/survey"
)

// surveyFile examines saved Nodes. The path "-" stands for stdin.
func surveyFile(ctx context.Context, path string, stdin io.Reader) (diagnose.Report, error) {
	var text string
	read := make(chan error, 1)
	go func() { // a read from a terminal or a pipe cannot be interrupted
		var err error
		if path == "-" {
			text, err = config.ReadInput(stdin, preflight.MaxFileSize)
		} else {
			text, err = config.ReadText(path, preflight.MaxFileSize)
		}
		read <- err
	}()
	select {
	case <-ctx.Done():
		return diagnose.Report{}, ctx.Err()
	case err := <-read:
		if err != nil {
			return diagnose.Report{}, err
		}
	}
	facts, err := preflight.Parse(ctx, text)
	if err != nil {
		return diagnose.Report{}, fmt.Errorf("%s: %w", either(path == "-", "standard input", model.OneLine(path)), err)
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
