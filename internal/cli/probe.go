package cli

import "github.com/spf13/cobra"

func newProbeCommand(g *globals) *cobra.Command {
	probe := func(name, short string, needReady bool) *cobra.Command {
		return &cobra.Command{Use: name, Short: short, Args: takes(0, 0), RunE: func(cmd *cobra.Command, _ []string) error {
			status, err := g.client().Status(cmd.Context())
			if err != nil || !needReady {
				return err
			}
			return status.Unready()
		}}
	}
	return group("probe", "Check the running twill, for a kubelet or a service manager",
		probe("live", "Succeed if the running twill answers", false), probe("ready", "Succeed if pods can start", true))
}
