package cli

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/agent"
	"github.com/twillnet/twill/internal/cni/install"
	"github.com/twillnet/twill/internal/control"
	"github.com/twillnet/twill/internal/datadir"
	"github.com/twillnet/twill/internal/hns"
	"github.com/twillnet/twill/internal/hostnet"
	"github.com/twillnet/twill/internal/localsock"
	"github.com/twillnet/twill/internal/model"
)

// nodeFlags are those that a server and an agent share.
type nodeFlags struct {
	agent   agent.Config
	labels  []label
	chain   []string
	level   slog.Level
	metrics metricsAddress
	flags   *pflag.FlagSet
	// serverPort is zero unless a server runs in the same process.
	serverPort uint16
}

func addNodeFlags(flags *pflag.FlagSet) *nodeFlags {
	n := &nodeFlags{agent: agent.Config{Port: model.DefaultNodePort, CNI: install.Options{ConfDir: defaultCNIConfDir, BinDir: defaultCNIBinDir}}}
	n.flags = flags
	c := &n.agent
	c.Engine, c.WGSocketDir, c.BalancerPort = model.EngineAuto, "/var/run/wireguard", model.DefaultBalancerPort
	flags.Var(single(&c.Name, "name", model.ParseNodeName), "node-name", "this node's name (default: the host name)")
	flags.Var(list(&n.labels, "key=value", parseLabel), "node-label", "a label for this node; can be repeated")
	flags.Var(single(&c.Port, "port", parsePort), "node-port", "UDP port for traffic between nodes")
	flags.Var(single(&c.BalancerPort, "port", parsePort), "balancer-port", "TCP port on the loopback that leads to the API servers")
	flags.Var(single(&c.CNI.ConfDir, "dir", parsePath), "cni-conf-dir", "where the container runtime reads CNI configs")
	flags.Var(single(&c.CNI.BinDir, "dir", parsePath), "cni-bin-dir", "where the container runtime finds CNI plugins")
	flags.Var(listValue[string]{target: &n.chain, kind: "plugin", parse: parseText, split: splitChain},
		"cni-chain", "a CNI plugin to run after twill's, as a name or a JSON object; can be repeated")
	flags.Var(single(&c.Engine, "engine", model.ParseEngine), "engine", "whose WireGuard to use: kernel, userspace, or auto for the kernel's where it exists")
	flags.Var(single(&c.WGSocketDir, "dir", parsePath), "wg-socket-dir", "where 'wg show' finds the userspace engine")
	flags.BoolVar(&c.Relay, "relay", false, "relay for pairs that have no direct path; the node's UDP port must be reachable")
	flags.BoolVar(&c.PortMapping, "port-mapping", true, "ask the router for a port by PCP, NAT-PMP or UPnP")
	flags.BoolVar(&c.PortGuessing, "port-guessing", true, "guess ports to get through a hard NAT, which can look like a scan")
	addLinkFlags(flags, c)
	addMetricsFlag(flags, &n.metrics)
	addLogLevelFlag(flags, &n.level)
	return n
}

func splitChain(text string) []string {
	if strings.HasPrefix(text, "{") {
		return []string{text}
	}
	return splitList(text)
}

func (n *nodeFlags) logger(cmd *cobra.Command) *slog.Logger { return newLogger(cmd, &n.level) }

// prepare does without the Node's annotations if it cannot with them. An agent that
// never starts would never hear that they have been put right.
func (n *nodeFlags) prepare(dir *datadir.Dir, log *slog.Logger) (_ *agent.Agent, err error) {
	if n.agent.Settings, err = agent.LoadSettings(dir.Path); err != nil {
		return nil, err
	}
	if plain := *n; len(n.agent.Settings) > 0 {
		n.agent.SettingsError = n.override()
		a, err := n.prepareAsIs(dir, log)
		if err == nil {
			return a, nil
		}
		*n = plain
		n.agent.SettingsError = fmt.Errorf("with them the agent cannot start, so it takes none: %w", err)
	}
	return n.prepareAsIs(dir, log)
}

func (n *nodeFlags) prepareAsIs(dir *datadir.Dir, log *slog.Logger) (_ *agent.Agent, err error) {
	c := n.agent
	c.DataDir, c.Log, c.Labels = dir.Path, log, labelMap(n.labels)
	if c.CNI.Chain, err = install.ParseChain(n.chain); err != nil {
		return nil, err
	}
	return agent.Prepare(c)
}

func addAgentFlags(flags *pflag.FlagSet) (*agent.Access, *tokenFlags, *nodeFlags) {
	access := new(agent.Access)
	flags.Var(single(&access.Server, "url", control.ParseAddress), "server", "the server, as https://HOST:7350; remembered after the first start")
	token := addTokenFlags(flags, "the `token` to join with; not needed once joined")
	flags.Var(single(&access.BootstrapDir, "dir", parsePath), "bootstrap-dir", "in a pod of 'twill manifest', the volume with the servers' addresses and the pod's token")
	return access, token, addNodeFlags(flags)
}

func newAgentCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use: "agent", Short: "Join this machine to a cluster, and run its pod network", Args: takes(0, 0),
		Example: "  twill agent --server https://203.0.113.7:7350 --token TW1...",
	}
	access, token, node := addAgentFlags(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		node.agent.InPod = access.BootstrapDir != ""
		node.agent.HNS, _ = cmd.Context().Value(standInKey{}).(hns.Service)
		var tokenErr error
		if access.Token, tokenErr = token.read(); tokenErr != nil && !isWiped(tokenErr) {
			return tokenErr
		}
		if err := checkMetricsPort(cmd.Flags(), metricsFlag, node.metrics); err != nil {
			return err
		}
		if err := hostnet.CheckPrivilege(); err != nil {
			return err
		}
		dir, err := datadir.Open(g.dataDir)
		if err != nil {
			return err
		}
		defer dir.Close()
		if err := node.metrics.listen(cmd.Context()); err != nil {
			return err
		}
		a, err := node.prepare(dir, node.logger(cmd))
		if err != nil {
			return err
		}
		defer a.Close()
		if tokenErr != nil && !a.Joined() {
			return tokenErr
		}
		return runDaemon(cmd.Context(), dir, a, nil, func(ctx context.Context) error { return a.Run(ctx, *access) })
	}
	return cmd
}

// gcPercent is below Go's 100, as memory counts on every node, and pod traffic makes no garbage.
const gcPercent = 50

// runDaemon runs roles beside the control socket, until ctx ends or one of them fails.
func runDaemon(ctx context.Context, dir *datadir.Dir, a admin.Agent, s admin.Server, roles ...func(context.Context) error) error {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
	listener, err := localsock.Listen(filepath.Join(dir.Path, admin.SocketName))
	if err != nil {
		return err
	}
	defer listener.Close()
	defer watchDaemon(ctx, a, s)()
	defer tellSystemd(ctx, admin.Daemon{Agent: a, Server: s})()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return admin.Serve(ctx, listener, a, s) })
	for _, run := range roles {
		group.Go(func() error { return run(ctx) })
	}
	return group.Wait()
}
