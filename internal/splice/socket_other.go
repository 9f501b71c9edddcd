//go:build !linux

package splice

import (
	"net"
	"net/netip"
	"time"
)

// Dial connects with a net.Dialer. Only Linux has the options.
func Dial(to netip.AddrPort, timeout time.Duration, _ Options) (net.Conn, error) {
	return net.DialTimeout("tcp", to.String(), timeout)
}
