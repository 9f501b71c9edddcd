package cli

import (
	"context"
	"errors"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/agent"
	"github.com/twillnet/twill/internal/metrics"
	"github.com/twillnet/twill/internal/server"
)

// watchedDaemon is a metrics.Process. agent or server is nil where the process is not one.
type watchedDaemon struct {
	admin.Daemon
	agent  *agent.Agent
	server *server.Server
}

func watchDaemon(ctx context.Context, a admin.Agent, s admin.Server) (stop func()) {
	d := watchedDaemon{Daemon: admin.Daemon{Agent: a, Server: s}}
	d.agent, _ = a.(*agent.Agent)
	d.server, _ = s.(*server.Server)
	return endpointOf(ctx).Watch(d)
}

func (d watchedDaemon) Live(ctx context.Context) error {
	if d.agent == nil {
		return nil
	}
	return d.agent.Live(ctx)
}

func (d watchedDaemon) Ready(ctx context.Context) error {
	status, err := d.Status(ctx)
	if err == nil && !status.Ready {
		return errors.New(oneLine(status.Unready())) // which leaves out tokens
	}
	return err
}

func (d watchedDaemon) Read(ctx context.Context) (r metrics.Readings, err error) {
	// This comes before the status, which then is whole if the node is seen to have joined.
	if d.agent != nil {
		err = d.agent.Measure(ctx, &r)
	}
	if err == nil && d.server != nil {
		err = d.server.Measure(ctx, &r)
	}
	if err != nil {
		return r, err
	}
	status, err := d.Status(ctx)
	r.Status, r.Ready = &status, status.Ready
	return r, err
}
