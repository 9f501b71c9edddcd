package front

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/twillnet/twill/internal/proxy"
	"github.com/twillnet/twill/internal/splice"
)

// connectTimeout outlasts a gateway's tries of several backends.
const connectTimeout = 15 * time.Second

// Tunnel is the node's side of Tunneling, for clients that dial an address and so send no server name.
type Tunnel struct {
	Listen netip.AddrPort
	// Gateways are each HOST:PORT. The one that last worked is tried first.
	Gateways []string
	// Target is what the CONNECT names.
	Target string
	Log    *slog.Logger
}

// Run returns when ctx ends, or if it cannot listen.
func (t Tunnel) Run(ctx context.Context) error {
	l, err := listen(t.Listen.String())
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = l.Close() })()
	t.Log.Info("the tunnel is open", "listen", t.Listen, "to", t.Target)
	var running sync.WaitGroup
	var preferred atomic.Int32
	warnings := rate.Sometimes{Interval: 10 * time.Second}
	accept(l, &running, func(client net.Conn) {
		var failures []error
		first := int(preferred.Load())
		for i := range t.Gateways {
			i = (first + i) % len(t.Gateways)
			gateway, err := t.connect(ctx, t.Gateways[i])
			if err == nil {
				preferred.Store(int32(i))
				join(ctx, client, gateway, connectTimeout)
				return
			}
			failures = append(failures, fmt.Errorf("%s: %w", t.Gateways[i], err))
		}
		warnings.Do(func() { t.Log.Warn("no gateway takes the connection", "to", t.Target, "err", errors.Join(failures...)) })
		splice.Reset(client)
	})
	running.Wait()
	return nil
}

func (t Tunnel) connect(ctx context.Context, gateway string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: 2 * dialTimeout, KeepAliveConfig: keepAlive}
	conn, err := dialer.DialContext(ctx, "tcp", gateway)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if conn.RemoteAddr().String() == t.Listen.String() {
		err = errors.New("that is the tunnel itself: give --via the address in the Exposure's status")
	} else {
		err = t.ask(conn)
	}
	if err != nil {
		splice.Reset(conn)
		return nil, err
	}
	return conn, nil
}

func (t Tunnel) ask(conn net.Conn) error {
	_ = conn.SetDeadline(time.Now().Add(connectTimeout))
	if _, err := fmt.Fprintf(conn, "CONNECT %s HTTP/1.1\r\nHost: %[1]s\r\n\r\n", t.Target); err != nil {
		return err
	}
	reply, err := proxy.ReadReply(conn) //nolint:bodyclose // the body is the connection
	if err != nil {
		return fmt.Errorf("it does not answer as a gateway's shared port does: %w", err)
	}
	if reply.StatusCode != http.StatusOK {
		why, _ := io.ReadAll(io.LimitReader(reply.Body, 200))
		return fmt.Errorf("%s: %s", reply.Status, strings.TrimSpace(string(why)))
	}
	return conn.SetDeadline(time.Time{})
}
