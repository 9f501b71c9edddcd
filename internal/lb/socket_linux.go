package lb

import (
	"errors"
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

func setOption(raw syscall.RawConn, level, option, value int) (err error) {
	controlErr := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, value) })
	return errors.Join(controlErr, err)
}

func setMark(raw syscall.RawConn, mark int) error {
	return setOption(raw, unix.SOL_SOCKET, unix.SO_MARK, mark)
}

// allowAbsentAddress lets a socket listen before the mesh's link has its address. It serves both families.
func allowAbsentAddress(raw syscall.RawConn) error {
	return setOption(raw, unix.SOL_IP, unix.IP_FREEBIND, 1)
}

// chooseSourcePortLate keeps a socket that is bound to an address from taking a port all to itself.
func chooseSourcePortLate(raw syscall.RawConn) error {
	return setOption(raw, unix.SOL_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1)
}

// delayACKs lets the first ACKs ride on data, which saves packets. A listener's connections inherit it.
func delayACKs(raw syscall.RawConn) { _ = setOption(raw, unix.IPPROTO_TCP, unix.TCP_QUICKACK, 0) }

func hasSpoken(client *net.TCPConn) bool {
	waiting := 0
	if raw, err := client.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { waiting, _ = unix.IoctlGetInt(int(fd), unix.SIOCINQ) })
	}
	return waiting > 0
}
