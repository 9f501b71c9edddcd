// Package cli is twill's command line.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/agent"
	"github.com/twillnet/twill/internal/config"
	"github.com/twillnet/twill/internal/datadir"
	"github.com/twillnet/twill/internal/hns"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/version"
)

// Main runs the command that the process was given, and returns its exit status.
func Main() int { return MainOn(nil) }

// MainOn is Main for a program that brings a stand-in for Windows' HNS.
func MainOn(standIn hns.Service) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	ctx = context.WithValue(ctx, standInKey{}, standIn)
	if isPlugin(os.Args[0]) {
		return runCommand(ctx, makePlugin)
	}
	if runtime.GOOS == "darwin" {
		return runCommand(ctx, makeLaptop)
	}
	if status, isService := runAsService(ctx); isService {
		return status
	}
	return runCommand(ctx, func(*cobra.Command) {})
}

// runCommand returns the exit status. It calls adjust on each command line that it makes.
func runCommand(ctx context.Context, adjust func(root *cobra.Command)) int {
	ctx, closeEndpoint := withEndpoint(ctx)
	defer closeEndpoint()
	for {
		root := newRoot(os.Environ())
		adjust(root)
		switch err := root.ExecuteContext(ctx); {
		case err == nil:
			return 0
		case errors.Is(err, errFaults):
			return 1
		case !errors.Is(err, agent.ErrStartAgain):
			root.PrintErrln(complaint(root, err))
			return failureStatus(err)
		}
	}
}

type standInKey struct{}

// tokenSecret finds a token that was put where something else belongs, and is then quoted back.
var tokenSecret = regexp.MustCompile(`(?i)(tw1[0-9a-f]{64}:*|\b[a-z0-9]{6}\.[a-z2-7]{26}\b)[a-z0-9.]*`)

// complaint is the line that a failed command prints. It may quote other machines.
func complaint(root *cobra.Command, err error) string {
	name := root.DisplayName()
	return name + ": " + model.Printable(strings.ReplaceAll(oneLine(err), "'twill --help'", "'"+name+" --help'"))
}

func oneLine(err error) string {
	lines := slices.DeleteFunc(strings.Split(err.Error(), "\n"), func(line string) bool { return strings.TrimSpace(line) == "" })
	for i := range lines {
		lines[i] = strings.TrimSpace(lines[i])
	}
	if len(lines) == 1 && strings.HasPrefix(lines[0], "unknown command") {
		lines[0] += ": see 'twill --help'" // cobra had nothing to suggest
	}
	return tokenSecret.ReplaceAllString(strings.ReplaceAll(strings.Join(lines, "; "), "?; ", "? "), "[token]")
}

// globals are the flags that every command takes.
type globals struct {
	dataDir string
	// typed are the flags on the command line, as against those from variables and --config.
	typed map[string]bool
}

func (g *globals) client() admin.Client { return admin.Client{DataDir: g.dataDir} }

func newRoot(environ []string) *cobra.Command {
	g := &globals{dataDir: datadir.Default()}
	root := &cobra.Command{
		Use:   "twill",
		Short: "The pod network for Kubernetes clusters whose nodes are anywhere",
		Long: `twill is the pod network for Kubernetes clusters whose nodes are anywhere.

Every flag can also be set by a variable, such as TWILL_DATA_DIR for --data-dir,
or by a key in the YAML file that --config names.` + hostConfigHelp,
		Version: version.String(), SilenceUsage: true, SilenceErrors: true,
	}
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		g.typed = map[string]bool{}
		cmd.Flags().Visit(func(flag *pflag.Flag) { g.typed[flag.Name] = true })
		useHostConfig(cmd, environ, hostConfig)
		if err := config.Apply(cmd.Flags(), environ, func(key string) bool { return hasFlag(root, key) }); err != nil {
			return settingsError{err}
		}
		return nil
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		if invalid, ok := errors.AsType[*pflag.InvalidValueError](err); ok {
			if flag := invalid.GetFlag(); flag.Value.Type() == "bool" {
				return fmt.Errorf("invalid value for --%s: write true or false", flag.Name)
			}
			return err // it has the cure already
		}
		return fmt.Errorf("%w: see '%s --help'", err, cmd.CommandPath())
	})
	root.PersistentFlags().Var(single(&g.dataDir, "dir", parsePath), "data-dir", "folder that holds the state and the control socket")
	root.PersistentFlags().String("config", "", "YAML `file` with values for flags")
	root.AddCommand(
		newServerCommand(g), newAgentCommand(g), newStatusCommand(g), newPingCommand(g), newDoctorCommand(g), newMapCommand(g),
		group("get", "List what the cluster has", newGetNodesCommand(g), newGetServersCommand(g), newGetRangesCommand(g)),
		group("delete", "Remove something from the cluster", newDeleteNodeCommand(g), newDeleteServerCommand(g), newDeleteRangeCommand(g)),
		newGatewayCommand(), newKubeconfigCommand(), newKubeProxyCommand(g),
		newApplyCommand(g), newTokenCommand(g), newTrustCACommand(g), newSnapshotCommand(g), newManifestCommand(g), newProbeCommand(g),
		newExplainCommand(g), newMigrateCommand(), newUseBalancerCommand(g), newUninstallCommand(g), newVersionCommand(),
	)
	root.AddCommand(systemCommands(g, environ)...)
	return root
}

func hasFlag(cmd *cobra.Command, name string) bool {
	return cmd.LocalFlags().Lookup(name) != nil || slices.ContainsFunc(cmd.Commands(), func(sub *cobra.Command) bool { return hasFlag(sub, name) })
}

// group is a command that only holds others. Unlike cobra's, it fails on an unknown one.
func group(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short, FParseErrWhitelist: cobra.FParseErrWhitelist{UnknownFlags: true}}
	cmd.AddCommand(commands...)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		var names []string
		for _, sub := range commands {
			names = append(names, sub.Name())
		}
		if len(args) > 0 {
			return fmt.Errorf("'twill %s' has no %.40q: use %s", name, args[0], strings.Join(names, ", "))
		}
		return fmt.Errorf("'twill %s' needs one more word: %s", name, strings.Join(names, ", "))
	}
	return cmd
}

// needsLinux refuses a role that a Windows host cannot have.
func needsLinux(cmd *cobra.Command) error {
	if runtime.GOOS == "windows" {
		return fmt.Errorf("'%s' does not run on Windows, which can only be a worker: run it on a Linux machine", cmd.CommandPath())
	}
	return nil
}

// takes checks the number of a command's arguments.
func takes(least, most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < least || len(args) > most {
			return errors.New("wrong number of arguments: write " + cmd.UseLine())
		}
		return nil
	}
}

func newVersionCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "version", Short: "Print twill's version", Args: takes(0, 0)}
	type versionInfo struct {
		Version string `json:"version"`
	}
	return reporting(cmd,
		func(context.Context, []string) (versionInfo, error) { return versionInfo{version.String()}, nil },
		func(p *printer, v versionInfo) { p.line("twill %s", v.Version) })
}
