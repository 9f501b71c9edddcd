//go:build unix

package uninstall

import (
	"github.com/twillnet/twill/internal/footprint"
	"github.com/twillnet/twill/internal/hostnet"
)

func removeNetwork(record *footprint.Record) (hostnet.Removal, error) { return hostnet.Remove(record) }

// Outside Windows, services belong to whoever installed them.

func (*Report) removeServices() error { return nil }

func serviceFiles(string) []string { return nil }
