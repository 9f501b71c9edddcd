package cli

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// This file makes "kubectl twill" of the same program, which kubectl finds on the PATH as kubectl-twill.

const pluginName = "kubectl twill"

// pluginCommands need neither root nor a twill on this machine.
var pluginCommands = []string{"status", "ping", "doctor", "map", "explain", "manifest", "migrate", "kubeconfig", "version"}

func isPlugin(program string) bool {
	return strings.TrimSuffix(strings.ToLower(filepath.Base(program)), ".exe") == "kubectl-twill"
}

func inPlugin(cmd *cobra.Command) bool { return cmd.Root().DisplayName() == pluginName }

func makePlugin(root *cobra.Command) {
	root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: pluginName}
	root.Long = `Ask the twill in a cluster about any of its nodes, through the Kubernetes API.

It uses kubectl's kubeconfig, and needs the ClusterRole twill-doctor.`
	root.Example = "  kubectl twill doctor\n  kubectl twill status --node home\n  kubectl twill ping --node home cloud"
	root.CompletionOptions.DisableDefaultCmd = true // the shell would never call it
	dataDir := root.PersistentFlags().Lookup("data-dir")
	for _, cmd := range slices.Clone(root.Commands()) {
		switch cmd.Name() {
		case "manifest":
			cmd.Flags().AddFlag(new(*dataDir)) // there it is the nodes'
		case "doctor":
			cmd.Short, cmd.Example = "Test the cluster or one node, and say what is wrong and how to fix it", "  twill doctor\n  twill doctor --node home -o json"
			cmd.Long = cmd.Short + ".\n\nIt ends within 10 s, with the status 1 if it has found a fault."
			var forANode pflag.FlagSet
			addIdleFlags(&forANode)
			forANode.VisitAll(func(f *pflag.Flag) { cmd.Flags().Lookup(f.Name).Hidden = true })
		case "status":
			cmd.Short = "Show a node, and its path to each peer"
		}
		cmd.Example = strings.ReplaceAll(cmd.Example, "  twill ", "  "+pluginName+" ")
		if !slices.Contains(pluginCommands, cmd.Name()) {
			root.RemoveCommand(cmd)
		}
	}
	dataDir.Hidden = true
}
