package lb

import "golang.org/x/sys/windows"

// Package syscall's errors of these meanings are made up, and match none of Winsock's.
const (
	errRefused   = windows.WSAECONNREFUSED
	errNoAddress = windows.WSAEADDRNOTAVAIL
	errNoFamily  = windows.WSAEAFNOSUPPORT
)
