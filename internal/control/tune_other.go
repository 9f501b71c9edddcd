//go:build !linux

package control

import "syscall"

// tune has nothing to set: Windows has no marks, and lets no program choose a segment size.
func tune(syscall.RawConn, int, int) error { return nil }
