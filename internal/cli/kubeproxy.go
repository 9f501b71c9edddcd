package cli

import (
	"errors"
	"log/slog"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/twillnet/twill/internal/kubeproxy"
)

func newKubeProxyCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use: "kube-proxy [flags] [-- ARGUMENT...]", Short: "Run a Windows node's kube-proxy on twill's network",
		Long: `Run a Windows node's kube-proxy on twill's network.

It waits for the agent, and gives kube-proxy the network's name, its source address
and the node's name, and then the arguments after --. It starts kube-proxy again
when that exits or the network is made anew, and ends it when it ends itself.`,
		Example: "  twill kube-proxy -- --enable-dsr=true",
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 && cmd.ArgsLenAtDash() != 0 {
				return errors.New("kube-proxy's own arguments come after --: write " + cmd.UseLine())
			}
			if slices.ContainsFunc(args, func(arg string) bool { return arg == "--config" || strings.HasPrefix(arg, "--config=") }) {
				return errors.New("with --config, kube-proxy would ignore the flags that twill gives it: give that file's settings as flags")
			}
			return nil
		},
	}
	var c kubeproxy.Config
	var level slog.Level
	flags := cmd.Flags()
	flags.Var(single(&c.Program, "file", parsePath), "program", `the path of kube-proxy.exe (default: RKE2's, or C:\k\kube-proxy.exe)`)
	flags.Var(single(&c.Kubeconfig, "file", parsePath), "kubeconfig", `kube-proxy's kubeconfig (default: RKE2's, or C:\k\config)`)
	addLogLevelFlag(flags, &level)

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := c.Find(); err != nil {
			return err
		}
		c.Args, c.Status, c.Output, c.Log = args, g.client().Status, cmd.ErrOrStderr(), newLogger(cmd, &level)
		return kubeproxy.Run(cmd.Context(), c)
	}
	return cmd
}
