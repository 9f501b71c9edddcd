package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/cni/install"
	"github.com/twillnet/twill/internal/metrics"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/plan"
	"github.com/twillnet/twill/internal/tunnel"
	"github.com/twillnet/twill/internal/udp"
	"github.com/twillnet/twill/internal/wake"
)

// A host programs the machine. It is all that differs between Linux and Windows.
type host interface {
	// prepare checks what it can without changing anything, and takes the node's port.
	prepare() (podService, error)
	// ownPort makes sure that the agent has its socket, which prepare may have had to leave.
	ownPort() error
	startEngine(context.Context, *tunnel.Underlay) (tunnel.Engine, error)
	// run keeps the machine as planned, until ctx ends.
	run(context.Context, *loop) error
	// testTraffic sends an exam's packets. The channels close when it has the host's state, and the paths.
	testTraffic(ctx context.Context, x *examination, hostSeen, settled <-chan struct{})
	// measure adds what the machine counts. Any goroutine may call it.
	measure(*metrics.Readings)

	// These are called on the loop's goroutine. replan returns the MTU of pods.
	replan(*loop) int
	inheritedRoutes() (map[netip.Prefix]plan.Route, error)
	describe(*loop, *admin.Status)
}

// podService is the agent's side of the CNI plugin.
type podService interface {
	Serve(context.Context, net.Listener) error
	Count() int
	Usage(blocks []netip.Prefix) (model.Usage, bool)
	Changed() <-chan struct{}
}

// hostState is what any goroutine may know of the host.
type hostState struct {
	// disturbed says that something on it has changed.
	disturbed chan struct{}
	// ready says that pods have been able to start, and usable that the host is still fit for them.
	ready, usable atomic.Bool
	mended        repairLog
	// migration has the stage that the CNI config is placed for.
	migration atomic.Pointer[model.Migration]
}

func (a *Agent) migration() model.Migration {
	return *cmp.Or(a.state.migration.Load(), new(model.Migration))
}

func (a *Agent) cniAt(stage model.Stage) install.Options {
	cni := a.config.CNI
	cni.Stage = stage
	return cni
}

func (a *Agent) noteRepair(kind, what string) { a.state.mended.note(a.log, kind, "restored", what) }

// declareReady installs the CNI config, which the runtime takes to mean that the node is ready.
func (a *Agent) declareReady(attrs ...any) error {
	cni := a.cniAt(a.migration().Stage)
	if err := a.footprint.NoteCNI(cni.ConfDir, cni.BinDir); err != nil {
		return err
	}
	if err := install.Install(cni); err != nil {
		return err
	}
	a.state.ready.Store(true)
	wake.Nudge(a.loop.Load().uplinks.stale)
	a.log.With("node", a.Name()).Info("node is ready", attrs...)
	return nil
}

func (a *Agent) checkCNIConfig() {
	var shadowed error
	if other := install.ShadowedBy(a.config.CNI.ConfDir, a.migration().Stage); other != "" {
		shadowed = fmt.Errorf("%s sorts before twill's: remove it", other)
	}
	a.reporter(problemCNI, "new pods will use another CNI config")(shadowed)
}

func (a *Agent) listen() (err error) {
	port := a.config.Port
	if a.conn, err = udp.Listen(port, model.BypassMark); err != nil {
		return fmt.Errorf("cannot listen on UDP port %d (%w): stop the program that has it, or choose another with --node-port", port, cmp.Or(errors.Unwrap(err), err))
	}
	return nil
}
