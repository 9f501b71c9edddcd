package udp

import (
	"errors"
	"net/netip"
)

// macOS is never a node, so there is no socket. These let the packages that hold one compile.

// Conn cannot be opened.
type Conn struct{}

// Listen fails.
func Listen(uint16, int) (*Conn, error) { return nil, errors.ErrUnsupported }

// Port is zero.
func (*Conn) Port() uint16 { return 0 }

// Close has nothing to close.
func (*Conn) Close() error { return nil }

// Send fails.
func (*Conn) Send(Target, ...[]byte) error { return errors.ErrUnsupported }

// Reader has nothing to read.
type Reader struct{}

// NewReader returns a Reader.
func (*Conn) NewReader() *Reader { return new(Reader) }

// ExpectBulk does nothing.
func (*Reader) ExpectBulk() {}

// Buffered is false.
func (*Reader) Buffered() bool { return false }

// Next fails.
func (*Reader) Next() (Datagram, error) { return Datagram{}, errors.ErrUnsupported }

// Trace fails.
func Trace(netip.AddrPort, []byte, int, func(netip.Addr) bool) ([]netip.Addr, error) {
	return nil, errors.ErrUnsupported
}
