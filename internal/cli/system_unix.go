//go:build unix

package cli

import (
	"context"

	"github.com/spf13/cobra"
)

const (
	defaultCNIConfDir = "/etc/cni/net.d"
	defaultCNIBinDir  = "/opt/cni/bin"

	// hostConfig is the file that the packages install.
	hostConfig     = "/etc/twill/config.yaml"
	hostConfigHelp = " On a node, unless --data-dir\nis given, that is " + hostConfig + " by default."
)

func systemCommands(*globals, []string) []*cobra.Command { return nil }

// runAsService has nothing to do: to systemd, twill is a program like any other.
func runAsService(context.Context) (status int, isService bool) { return 0, false }
