package cli

import (
	"fmt"
	"slices"

	"github.com/spf13/cobra"
)

// laptopAnnotation marks the root of a command line on a system that cannot be a node.
const laptopAnnotation = "twill.dev/laptop"

// makeLaptop leaves only the commands of "kubectl twill" working. The others stay, hidden, to say why they do not.
func makeLaptop(root *cobra.Command) {
	root.Annotations = map[string]string{laptopAnnotation: "true"}
	for _, cmd := range root.Commands() {
		if slices.Contains(pluginCommands, cmd.Name()) {
			continue
		}
		cmd.RemoveCommand(cmd.Commands()...)
		cmd.Hidden, cmd.DisableFlagParsing, cmd.Args = true, true, cobra.ArbitraryArgs
		cmd.RunE = func(cmd *cobra.Command, _ []string) error {
			return fmt.Errorf("'%s' is for a node, which needs Linux or Windows: run it there, or see 'twill --help' for what macOS can ask through a kubeconfig", cmd.CommandPath())
		}
	}
}

// onLaptop says that there is no twill on this machine to ask.
func onLaptop(cmd *cobra.Command) bool {
	return inPlugin(cmd) || cmd.Root().Annotations[laptopAnnotation] != ""
}
