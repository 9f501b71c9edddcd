package cli

import (
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/twillnet/twill/internal/kube/kubeconfig"
	"github.com/twillnet/twill/internal/kube/manifest"
)

func newManifestCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use: "manifest", Short: "Print the manifest that installs twill in a Kubernetes cluster", Args: takes(0, 0),
		Long: `Print the manifest that installs twill in a Kubernetes cluster.

The flags of 'twill server' and 'twill agent' are passed on to every server and
agent, and those that start with --gateway- to every gateway. Those that fit only
one machine, such as --token and --node-ip, are refused. The kubeconfig is
read for the API server's address. Nothing is contacted.`,
		Example: "  twill manifest --image registry.example.com/twill:v1 | kubectl apply -f -",
	}
	s := manifest.Defaults()
	var cluster clusterFlags
	var selector string
	flags := cmd.Flags()
	flags.Var(single(&s.Image, "name", manifest.ParseImage), "image", "the container image")
	flags.Var(list(&s.ImagePullSecrets, "name", manifest.ParseSecretName), "image-pull-secret", "a Secret in twill's namespace to pull the image with; can be repeated")
	flags.VarP(single(&s.Namespace, "name", manifest.ParseNamespace), "namespace", "n", "the namespace to run in")
	flags.Var(single(&selector, "selector", func(text string) (_ string, err error) {
		s.ServerSelector, err = manifest.ParseSelector(text)
		return text, err
	}), "server-selector", "the labels of the nodes that run servers (default node-role.kubernetes.io/control-plane)")
	addClusterFlags(flags, &cluster, "where to find the API server's address (default: as kubectl does)")
	passed := passFlagsOn(flags, newServerCommand(g).Flags(), newAgentCommand(g).Flags())
	collectGateway := addGatewayManifestFlags(flags, &s)
	collectMetrics := addMetricsManifestFlags(flags, &s)
	collectWindows := addWindowsManifestFlags(flags, &s)

	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if s.Server, s.Agent, err = passed.collect(); err != nil {
			return err
		}
		if err := collectGateway(); err != nil {
			return err
		}
		if err := collectWindows(); err != nil {
			return err
		}
		if err := collectMetrics(); err != nil {
			return err
		}
		if err := checkPassedFlags(flags); err != nil {
			return err
		}
		if cmd.Flag("data-dir").Changed { // the default is this machine's, which may run Windows
			s.Agent["data-dir"] = g.dataDir
		}
		address, err := kubeconfig.APIServer(cluster.kubeconfig, cluster.kubeContext)
		if err != nil {
			return err
		}
		if given, _ := s.Server["apiserver"].([]string); address != "" && !slices.Contains(given, address) {
			s.Server["apiserver"] = append(given, address)
		}
		text, err := manifest.Render(s)
		if err != nil {
			return err
		}
		_, err = io.WriteString(cmd.OutOrStdout(), text)
		return err
	}
	return cmd
}
