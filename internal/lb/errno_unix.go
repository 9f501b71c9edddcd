//go:build unix

package lb

import "golang.org/x/sys/unix"

const (
	errRefused   = unix.ECONNREFUSED
	errNoAddress = unix.EADDRNOTAVAIL
	errNoFamily  = unix.EAFNOSUPPORT
)
