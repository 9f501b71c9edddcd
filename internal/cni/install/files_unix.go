//go:build unix

package install

import "golang.org/x/sys/unix"

const (
	programSuffix = ""
	// modeBits must match. A stricter mode for others is the administrator's choice.
	modeBits = 0o500
)

func mayWrite(dir string) error { return unix.Access(dir, unix.W_OK|unix.X_OK) }
