package cli

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/twillnet/twill/internal/control"
	"github.com/twillnet/twill/internal/expose"
	"github.com/twillnet/twill/internal/front"
	"github.com/twillnet/twill/internal/hostnet"
	"github.com/twillnet/twill/internal/kube/manifest"
)

func newTunnelCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "tunnel", Short: "On a tenant's node, lead the API server's advertised address to the gateway", Args: takes(0, 0),
		Long: `On a tenant's node, lead the API server's advertised address to the gateway.

Pods dial the Service "kubernetes" by address, and so send no server name for
Tunneling to go by. This takes their connections, and sends an HTTP CONNECT.`,
		Example: "  twill gateway tunnel --listen 100.64.30.10:6443 --via a.example.com:443 --to apiserver.tenant-a.svc:443",
	}
	var t front.Tunnel
	var level slog.Level
	var printManifest bool
	s := manifest.Defaults()
	flags := cmd.Flags()
	flags.Var(single(&t.Listen, "address:port", parseListen), "listen", "the API server's --advertise-address and --secure-port; the address is put on lo")
	flags.Var(list(&t.Gateways, "host:port", parseHostPort), "via", "the gateway, as status.ports[].address of the Exposure has it; can be repeated")
	flags.Var(single(&t.Target, "host:port", parseHostPort), "to", "the tenant's Service, as status.ports[].connect of its Exposure has it")
	addLogLevelFlag(flags, &level)
	flags.BoolVar(&printManifest, "manifest", false, "print a DaemonSet that runs this in the tenant's cluster")
	flags.Var(single(&s.Image, "name", manifest.ParseImage), "image", "with --manifest, the container image")
	flags.Var(list(&s.ImagePullSecrets, "name", manifest.ParseSecretName), "image-pull-secret", "with --manifest, a Secret in kube-system to pull it with; can be repeated")

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if !t.Listen.IsValid() || len(t.Gateways) == 0 || t.Target == "" {
			return errors.New("the tunnel needs --listen, --via and --to: see 'twill gateway tunnel --help'")
		}
		isOwn := func(gateway string) bool {
			return strings.HasPrefix(gateway, strings.TrimSuffix(expose.HostPort(t.Listen.Addr().String(), 0), "0"))
		}
		if !t.Listen.Addr().IsLoopback() && slices.ContainsFunc(t.Gateways, isOwn) {
			return errors.New("--listen would hide the gateway that --via names: have the API server advertise an address that nothing else has")
		}
		if printManifest {
			text, err := manifest.RenderTunnel(s, manifest.Flags{"listen": t.Listen.String(), "via": t.Gateways, "to": t.Target, "log-level": strings.ToLower(level.String())})
			if err == nil {
				_, err = io.WriteString(cmd.OutOrStdout(), text)
			}
			return err
		}
		if err := needsLinux(cmd); err != nil {
			return err
		}
		remove, err := hostnet.AddAlias(t.Listen.Addr())
		if err != nil {
			return fmt.Errorf("--listen: %w", err)
		}
		defer remove()
		t.Log = newLogger(cmd, &level)
		if err := t.Run(cmd.Context()); err != nil {
			return fmt.Errorf("%w: stop what has that port, or have the API server use another", err)
		}
		return nil
	}
	return cmd
}

func parseListen(text string) (netip.AddrPort, error) {
	listen, err := netip.ParseAddrPort(text)
	addr := listen.Addr().Unmap()
	if err != nil || listen.Port() == 0 || addr.Zone() != "" || !addr.IsGlobalUnicast() && !addr.IsLoopback() {
		return netip.AddrPort{}, errors.New("not an address that an API server can advertise: write one such as 100.64.30.10:6443")
	}
	return netip.AddrPortFrom(addr, listen.Port()), nil
}

// parseHostPort also takes an Exposure's URL.
func parseHostPort(text string) (string, error) {
	hostText, portText, _ := net.SplitHostPort(strings.TrimSuffix(strings.TrimPrefix(strings.ToLower(text), "https://"), "/"))
	host, err := control.ParseHost(hostText)
	port, portErr := parsePort(portText)
	if err != nil || portErr != nil {
		return "", errors.New("not a host and a port: write them as a.example.com:443")
	}
	return expose.HostPort(expose.Canonical(string(host)), port), nil
}
