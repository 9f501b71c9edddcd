package cli

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/twillnet/twill/internal/agent"
	"github.com/twillnet/twill/internal/cni/install"
	"github.com/twillnet/twill/internal/config"
	"github.com/twillnet/twill/internal/datadir"
	"github.com/twillnet/twill/internal/hostnet"
	"github.com/twillnet/twill/internal/links"
	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/service"
	"github.com/twillnet/twill/internal/statefile"
)

func newServiceCommand(g *globals, environ []string) *cobra.Command {
	kubeProxy := newKubeProxyCommand(g)
	kubeProxy.RunE = func(cmd *cobra.Command, args []string) error {
		flags, err := serviceFlags(cmd, environ, g.dataDir)
		if err != nil {
			return err
		}
		return installService(cmd, service.KubeProxy, g.dataDir, slices.Concat(flags, []string{"--"}, args), pki.Token{})
	}
	return describeService(newInstallAgentCommand(g, environ), kubeProxy, newServiceUninstallCommand())
}

func newInstallAgentCommand(g *globals, environ []string) *cobra.Command {
	cmd := &cobra.Command{Args: takes(0, 0)}
	access, tokenFlags, node := addAgentFlags(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		token, err := tokenFlags.read()
		if err != nil {
			return err
		}
		if err := checkNode(node); err != nil {
			return err
		}
		if err := hostnet.CheckPrivilege(); err != nil {
			return err
		}
		switch cluster, err := agent.ClusterOf(g.dataDir); {
		case err != nil:
			return err
		case cluster == pki.Pin{} && access.BootstrapDir == "" && (access.Server.IsZero() || token.IsZero()):
			return errors.New("this machine has not joined yet: add --server https://HOST:7350 and --token")
		case cluster != pki.Pin{} && !token.IsZero() && token.Pin != cluster:
			return errors.New("this machine is a member of another cluster than the token's: leave out the token, or run 'twill uninstall' first")
		}
		flags, err := serviceFlags(cmd, environ, g.dataDir)
		if err != nil {
			return err
		}
		return installService(cmd, service.Agent, g.dataDir, flags, token)
	}
	return cmd
}

// checkNode makes those of an agent's checks that need no port or lock, which a service that is to be replaced still has.
func checkNode(node *nodeFlags) (err error) {
	cni := node.agent.CNI
	cni.Overlay = true
	if cni.Chain, err = install.ParseChain(node.chain); err != nil {
		return err
	}
	hostLinks, err := hostnet.Links()
	if err != nil {
		return err
	}
	if _, err := links.Choose(hostLinks, node.agent.Overrides, hostnet.RouteTo); err != nil {
		return err
	}
	return install.Check(cni)
}

// serviceFlags returns what the command was given, but for its token, in a form that
// means the same to a service: that has other variables, and starts in another folder.
func serviceFlags(cmd *cobra.Command, environ []string, dataDir string) (args []string, _ error) {
	given := map[string]bool{"token": true, "token-file": true, "data-dir": true}
	add := func(flag *pflag.Flag, value string) (err error) {
		if kind := flag.Value.Type(); kind == "dir" || kind == "file" || flag.Name == "config" && value != "" {
			value, err = filepath.Abs(config.CleanText(value))
		}
		args = append(args, "--"+flag.Name+"="+value)
		return err
	}
	err := add(cmd.Flag("data-dir"), dataDir)
	typed := pflag.NewFlagSet("", pflag.ContinueOnError)
	typed.AddFlagSet(cmd.Flags())
	onLine := map[string]bool{}
	err = errors.Join(err, typed.ParseAll(os.Args[1:], func(flag *pflag.Flag, value string) error {
		if onLine[flag.Name] = true; given[flag.Name] {
			return nil
		}
		return add(flag, value)
	}))
	for _, entry := range environ {
		name, value, _ := strings.Cut(entry, "=")
		name, isOurs := strings.CutPrefix(name, "TWILL_")
		flag := cmd.Flag(strings.ToLower(strings.ReplaceAll(name, "_", "-")))
		if !isOurs || flag == nil || !flag.Changed || given[flag.Name] || onLine[flag.Name] || config.CleanText(value) == "" {
			continue
		}
		if flag.Value.Type() == "bool" {
			value = flag.Value.String() // a variable may say "yes"
		}
		err = errors.Join(err, add(flag, value))
	}
	return args, err
}

func installService(cmd *cobra.Command, s service.Service, dataDir string, args []string, token pki.Token) error {
	if slices.ContainsFunc(args, tokenSecret.MatchString) {
		return errors.New("an argument holds a token, and every user can read a service's command line: give a token only with --token or --token-file")
	}
	if err := hostnet.CheckPrivilege(); err != nil {
		return err
	}
	dataDir, err := filepath.Abs(dataDir)
	if err == nil {
		err = datadir.Make(dataDir)
	}
	if err == nil && !token.IsZero() {
		path := filepath.Join(dataDir, service.TokenFile)
		err = statefile.Write(path, []byte(token.Reveal()+"\n"), 0o600)
		if args = append(args, "--token-file="+path); cmd.Flag("config").Changed {
			args = append(args, "--token=") // the file may have one too
		}
	}
	if err != nil {
		return err
	}
	switch err := s.Install(args); {
	case errors.Is(err, service.ErrEnded):
		log, _ := os.ReadFile(s.LogPath(dataDir))
		text := strings.TrimSpace(string(log))
		return fmt.Errorf("%w, and %s says: %s", err, s.LogPath(dataDir), strings.TrimPrefix(text[strings.LastIndexByte(text, '\n')+1:], "twill: "))
	case err != nil:
		return err
	}
	_, err = fmt.Fprintf(cmd.OutOrStdout(), "The service %s is running, and logs to %s.\n", s.Name, s.LogPath(dataDir))
	return err
}

func newServiceUninstallCommand() *cobra.Command {
	cmd := &cobra.Command{Args: takes(0, 1)}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		chosen := slices.DeleteFunc(slices.Clone(service.All), func(s service.Service) bool { return len(args) > 0 && s.Command != args[0] })
		if len(chosen) == 0 {
			return fmt.Errorf("no service runs %.40q: use agent or kube-proxy", args[0])
		}
		for _, s := range chosen {
			removed, err := s.Uninstall()
			if err != nil {
				return err
			}
			_, _ = fmt.Fprintf(cmd.OutOrStdout(), "The service %s %s.\n", s.Name, either(removed, "is removed", "was not installed"))
		}
		return nil
	}
	return cmd
}
