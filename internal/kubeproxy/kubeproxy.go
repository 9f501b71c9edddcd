// Package kubeproxy keeps a Windows host's kube-proxy running on twill's HNS network.
package kubeproxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os/exec"
	"slices"
	"time"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/wake"
)

const (
	// askInterval is short beside the 10 s that kube-proxy waits for an overlay to settle.
	askInterval = 2 * time.Second
	// A kube-proxy that exits is started again after firstPause, and then ever more slowly, until it stays up for lastPause.
	firstPause = time.Second
	lastPause  = 30 * time.Second
)

// Config says what to run.
type Config struct {
	Program, Kubeconfig string
	// Args come last, so they overrule twill's.
	Args []string
	// Status asks the local agent.
	Status func(context.Context) (admin.Status, error)
	// Output gets all that kube-proxy prints.
	Output io.Writer
	Log    *slog.Logger
}

// A network is all that kube-proxy must start again for. That leaves out the carrier.
type network struct {
	admin.Overlay
	node model.NodeName
}

func (c Config) arguments(n network) []string {
	return slices.Concat([]string{
		"--proxy-mode=kernelspace", "--kubeconfig=" + c.Kubeconfig, "--hostname-override=" + string(n.node),
		"--network-name=" + n.Network, "--source-vip=" + n.SourceVIP.String(),
		// Its endpoints need the overlay's outer address, which need not be the Node's InternalIP.
		"--bind-address=" + n.Address.String(),
	}, c.Args)
}

// Run returns once ctx has ended, and kube-proxy with it.
func Run(ctx context.Context, c Config) error {
	if err := bindChildren(); err != nil {
		c.Log.Warn("kube-proxy would outlive a crash of twill", "error", err)
	}
	var current network
	var waitingFor string
	stop := func() {}
	defer func() { stop() }()
	for ticker := time.NewTicker(askInterval); ; {
		// Services must go on working while the agent is away, so only news of a network changes anything.
		switch next, err := c.ask(ctx); {
		case ctx.Err() != nil:
		case err != nil && err.Error() != waitingFor:
			waitingFor = err.Error()
			c.Log.Info("waiting for the agent", "reason", err)
		case err == nil:
			if waitingFor = ""; next != current {
				stop()
				current, stop = next, c.start(ctx, next)
			}
		}
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
	}
}

func (c Config) ask(ctx context.Context) (network, error) {
	status, err := c.Status(ctx)
	if err != nil {
		return network{}, err
	}
	if status.Overlay == nil {
		return network{}, errors.New("it has no HNS network, which only a Windows node gets: see 'twill status'")
	}
	n := network{*status.Overlay, status.Node}
	n.Carrier = ""
	return n, nil
}

// start keeps kube-proxy running until stop, which waits for it, as two would fight over HNS.
func (c Config) start(ctx context.Context, n network) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		for pause := firstPause; ctx.Err() == nil; pause = min(2*pause, lastPause) {
			began := time.Now()
			err := c.runOnce(ctx, n)
			if ctx.Err() != nil {
				return
			}
			if time.Since(began) > lastPause {
				pause = firstPause
			}
			c.Log.Warn("kube-proxy is not running", "reason", err, "retry", pause)
			wake.Sleep(ctx, pause, nil)
		}
	}()
	return func() { cancel(); <-done }
}

// runOnce kills kube-proxy when ctx ends. Windows has no gentler way, and its rules stay in HNS.
func (c Config) runOnce(ctx context.Context, n network) error {
	cmd := exec.CommandContext(ctx, c.Program, c.arguments(n)...)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = c.Output, c.Output, time.Second
	c.Log.Info("starting kube-proxy", "program", c.Program, "kubeconfig", c.Kubeconfig, "network", n.Network, "id", n.ID, "sourceVIP", n.SourceVIP)
	if err := cmd.Start(); err != nil {
		return err
	}
	_ = cmd.Wait()
	return fmt.Errorf("it ended with %v", cmd.ProcessState)
}
