//go:build !linux

package lb

import (
	"net"
	"syscall"
)

// A Windows host has no address in the mesh and no routes to bypass. The rest only saves packets.

func setMark(syscall.RawConn, int) error { return nil }

func allowAbsentAddress(syscall.RawConn) error { return nil }

func chooseSourcePortLate(syscall.RawConn) error { return nil }

func delayACKs(syscall.RawConn) {}

func hasSpoken(*net.TCPConn) bool { return false }
