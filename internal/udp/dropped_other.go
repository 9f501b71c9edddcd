//go:build !linux

package udp

// Dropped returns zero, as only Linux keeps such a count for a socket.
func (*Conn) Dropped() uint64 { return 0 }
