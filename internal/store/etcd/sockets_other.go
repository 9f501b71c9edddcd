//go:build !linux

package etcd

// Servers run only on Linux, so no connection needs watching over.

func watchOver(int) {}

func watchOverDialled([]uint16) {}
