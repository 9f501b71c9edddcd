package cli

import (
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
)

// portableCommands are not about the twill on this machine. A manifest must not take in its settings.
var portableCommands = []string{"manifest", "kubeconfig", "gateway", "version", "help", "completion", cobra.ShellCompRequestCmd}

// useHostConfig makes path the default of --config, so that commands find the twill that the units run.
// Whoever names a data directory means another twill, and whoever cannot read the file does without.
func useHostConfig(cmd *cobra.Command, environ []string, path string) {
	top := cmd
	for top.HasParent() && top.Parent().HasParent() {
		top = top.Parent()
	}
	dataDir := cmd.Flag("data-dir")
	namesDataDir := dataDir.Changed || dataDir.Value.String() != dataDir.DefValue || slices.ContainsFunc(environ, func(entry string) bool {
		value, found := strings.CutPrefix(entry, "TWILL_DATA_DIR=")
		return found && value != ""
	})
	flag := cmd.Flag("config")
	if flag.Changed || namesDataDir || onLaptop(cmd) || slices.Contains(portableCommands, top.Name()) {
		return
	}
	if file, err := os.Open(path); err == nil {
		_ = file.Close()
		_ = flag.Value.Set(path) // it stays unchanged, so TWILL_CONFIG still wins
	}
}
