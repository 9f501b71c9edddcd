package control

import (
	"context"
	"fmt"
	"net"
	"syscall"

	"github.com/twillnet/twill/internal/proxy"
)

const maxHeaderBytes = 16 << 10

// dialTCP connects to the server, through the proxy that HTTPS_PROXY and
// NO_PROXY call for.
func (d *Dialer) dialTCP(ctx context.Context) (net.Conn, error) {
	target := d.Address.HostPort()
	through, err := proxy.For(target)
	if err != nil {
		return nil, &Refusal{Message: err.Error()}
	}
	dialer := net.Dialer{
		KeepAlive: -1, // Watch does this, and end to end
		Control:   func(_, _ string, raw syscall.RawConn) error { return tune(raw, d.Mark, d.segmentSize()) },
	}
	if through == nil {
		conn, err := dialer.DialContext(ctx, "tcp", target)
		if err != nil {
			return nil, fmt.Errorf("%w: check that the server runs, and that TCP port %d is open to it", err, d.Address.Port)
		}
		return conn, nil
	}
	return proxy.Dial(ctx, &dialer, through, target)
}
