package checkup

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/twillnet/twill/internal/control"
	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/hostnet"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/proxy"
	"github.com/twillnet/twill/internal/stagger"
	"github.com/twillnet/twill/internal/udp"
	"github.com/twillnet/twill/internal/wake"
	"github.com/twillnet/twill/internal/wire"
)

// mark takes a test past twill's own routes, as the agent's packets go.
func mark() int {
	if hostnet.CheckPrivilege() != nil {
		return 0
	}
	return model.BypassMark
}

// Server makes a new connection to each of a server's addresses, as a stranger, until one is good.
// With a zero pin, any twill server will do.
func Server(ctx context.Context, name model.NodeName, addresses []control.Address, pin pki.Pin) diagnose.ServerTrial {
	stranger, err := pki.SelfSigned(pki.NewKey())
	if err != nil {
		return diagnose.ServerTrial{Name: name, Address: addresses[0].String(), Port: addresses[0].Port, Reach: diagnose.ReachClosed, Failure: err.Error()}
	}
	trials := make([]diagnose.ServerTrial, len(addresses))
	open, failures := stagger.First(ctx, len(addresses), control.AddressLead, func(ctx context.Context, i int) (err error) {
		trials[i], err = visit(ctx, &control.Dialer{Address: addresses[i], Pin: pin, Server: name, Mark: mark(), Certificate: func() *tls.Certificate { return &stranger }})
		return err
	})
	if open >= 0 {
		return trials[open]
	}
	var telling []diagnose.ServerTrial
	for i, err := range failures {
		// That another server is at the address for all of them says nothing of this one.
		if err != nil && !errors.Is(err, control.ErrOtherServer) {
			telling = append(telling, trials[i])
		}
	}
	if len(telling) == 0 {
		return trials[0]
	}
	best := telling[0]
	for _, t := range telling[1:] {
		best.Failure += "; to " + t.Address + ": " + t.Failure
	}
	return best
}

// visit also returns the error behind a trial that has failed.
func visit(ctx context.Context, dialer *control.Dialer) (diagnose.ServerTrial, error) {
	trial := diagnose.ServerTrial{Name: dialer.Server, Address: dialer.Address.String(), Port: dialer.Address.Port, Reach: diagnose.ReachOpen}
	date, err := dialer.Visit(ctx)
	clock, isClock := errors.AsType[*pki.ClockError](err)
	switch {
	case err != nil && !isClock:
		trial.Reach, trial.Failure = reachOf(dialer.Address, err)
		return trial, err
	case !date.IsZero():
		trial.Ahead = new(time.Since(date))
	// Behind a reverse proxy only its certificate tells, and only by how much at least.
	case isClock && clock.Now.Before(clock.NotBefore):
		trial.Ahead = new(clock.Now.Sub(clock.NotBefore))
	case isClock:
		trial.Ahead = new(clock.Now.Sub(clock.NotAfter))
	}
	return trial, nil
}

// winsockUnroutable is WSAENETUNREACH, and no error of another system. On Windows, syscall's own is made up.
const winsockUnroutable = syscall.Errno(10051)

func reachOf(address control.Address, err error) (_ diagnose.Reach, failure string) {
	through, _ := proxy.For(address.HostPort()) // the dial names a malformed one
	lookup, isLookup := errors.AsType[*net.DNSError](err)
	_, isRefusal := errors.AsType[*control.Refusal](err)
	switch {
	case isLookup && through == nil: // or else the name is the proxy's
		return diagnose.ReachUnresolved, lookup.Error()
	case isRefusal, errors.Is(err, pki.ErrForeign):
		return diagnose.ReachForeign, causeOf(err)
	case errors.Is(err, control.ErrOtherServer):
		return diagnose.ReachClosed, control.ErrOtherServer.Error()
	case errors.Is(err, syscall.ENETUNREACH), errors.Is(err, winsockUnroutable):
		return diagnose.ReachUnroutable, causeOf(err)
	case errors.Is(err, control.ErrGateway), through != nil:
		return diagnose.ReachProxy, err.Error()
	}
	return diagnose.ReachClosed, causeOf(err)
}

// causeOf leaves out the layers that a failure to connect has come through.
func causeOf(err error) string {
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "dial" || errors.Is(err, context.DeadlineExceeded) {
		return plainly(err).Error()
	}
	return err.Error()
}

// STUN reports whether any of the addresses answers a new socket.
func STUN(ctx context.Context, addrs []netip.AddrPort) bool {
	conn, err := udp.Listen(0, mark())
	if err != nil {
		return false
	}
	ctx, cancel := context.WithCancel(ctx)
	var tx wire.STUNTx
	_, _ = rand.Read(tx[:]) // never fails
	var asking sync.WaitGroup
	defer asking.Wait()
	defer cancel()
	asking.Go(func() {
		defer conn.Close()
		for ; ctx.Err() == nil && len(addrs) > 0; wake.Sleep(ctx, resendInterval, nil) {
			for _, addr := range addrs {
				_ = conn.Send(udp.Target{Remote: addr}, wire.STUNRequest(tx)) // some have no route
			}
		}
	})
	for reader := conn.NewReader(); ; {
		datagram, err := reader.Next()
		if err != nil {
			return false
		}
		if answered, _, err := wire.ParseSTUNResponse(datagram.Data); err == nil && answered == tx {
			return true
		}
	}
}
