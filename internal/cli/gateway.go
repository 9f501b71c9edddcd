package cli

import (
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/twillnet/twill/internal/api/v1alpha1"
	"github.com/twillnet/twill/internal/control"
	"github.com/twillnet/twill/internal/expose"
	"github.com/twillnet/twill/internal/front"
	"github.com/twillnet/twill/internal/gateway"
	"github.com/twillnet/twill/internal/kube/manifest"
	"github.com/twillnet/twill/internal/model"
)

// gatewayFlags are those that a manifest can pass on.
type gatewayFlags struct {
	gateway.Config
	annotations []label
	level       slog.Level
	metrics     metricsAddress
}

func addGatewayFlags(flags *pflag.FlagSet) *gatewayFlags {
	g := &gatewayFlags{Config: gateway.Config{
		FrontService: "twill-gateway", Ports: expose.PortRange{First: 20000, Last: 29999}, Strategy: v1alpha1.NodePort,
		CertificateLifetime: 90 * 24 * time.Hour, Linger: 10 * time.Second, Drain: 20 * time.Second,
		Front: front.Config{Port: model.DefaultGatewayPort, MaxConnections: 100_000, HandshakeTimeout: 10 * time.Second},
	}}
	flags.Var(single(&g.Strategy, "strategy", expose.ParseStrategy), "strategy", "for Exposures that name none: NodePort, LoadBalancer or Tunneling")
	flags.Var(listValue[label]{target: &g.annotations, kind: "key=value", parse: parseAnnotation, split: func(text string) []string { return []string{text} }},
		"service-annotation", "an annotation for every front's Service; can be repeated")
	flags.Var(single(&g.Class, "class", manifest.ParseQualifiedName), "service-class", "the loadBalancerClass of every front's Service")
	flags.Var(single(&g.FrontService, "name", manifest.ParseServiceName), "front-service", "the shared front's Service, in the gateway's namespace")
	flags.Var(list(&g.Advertise, "host", parseHost), "front-address", "an address or name of the shared front that its Service does not list or, with no Service, of this machine; can be repeated")
	flags.Var(single(&g.Front.Port, "port", parsePort), "listen-port", "the gateway's own port for Tunneling")
	flags.Var(single(&g.Ports, "first-last", expose.ParsePortRange), "port-range", "the ports that NodePort and LoadBalancer take theirs from")
	flags.Var(single(&g.CertificateLifetime, "duration", parseLifetime), "serving-cert-lifetime", "how long an API server's certificate lasts; it is renewed after two thirds")
	flags.BoolVar(&g.PodsOnly, "pods-only", false, "refuse Services that have no selector, and pods on the host's network")
	flags.Var(single(&g.Front.MaxConnections, "count", parseCount), "max-connections", "the most connections that one gateway holds; no tenant gets more than half")
	flags.Var(single(&g.Linger, "duration", parseDuration), "linger", "how long a gateway still accepts connections after SIGTERM")
	flags.Var(single(&g.Drain, "duration", parseDuration), "drain", "how long open connections have to finish, once --linger is over")
	addMetricsFlag(flags, &g.metrics)
	addLogLevelFlag(flags, &g.level)
	return g
}

func (g *gatewayFlags) finish() error {
	g.Annotations = labelMap(g.annotations)
	if g.Ports.Contains(g.Front.Port) {
		return fmt.Errorf("the gateway's own port %d is in its port range %v: give it one outside", g.Front.Port, g.Ports)
	}
	if port := g.metrics.port; port == g.Front.Port || g.Ports.Contains(port) {
		return fmt.Errorf("the metrics' port %d is the gateway's own, or in its port range %v: choose another", port, g.Ports)
	}
	return nil
}

func newGatewayCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "gateway", Short: "Expose hosted control planes, as their Exposures ask", Args: takes(0, 0),
		Example: "  twill manifest --gateway | kubectl apply -f -",
	}
	flags := cmd.Flags()
	g := addGatewayFlags(flags)
	flags.Var(single(&g.Kubeconfig, "file", parsePath), "kubeconfig", "the kubeconfig of the hosting cluster (default: as kubectl does, or the pod's account)")
	flags.VarP(single(&g.Namespace, "name", manifest.ParseNamespace), "namespace", "n", "where the shared front is (default: the pod's, or the context's unless only twill-system has one)")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := needsLinux(cmd); err != nil {
			return err
		}
		if err := g.finish(); err != nil {
			return err
		}
		if err := g.metrics.listen(cmd.Context()); err != nil {
			return err
		}
		g.Metrics = endpointOf(cmd.Context())
		g.Log, g.UsualNamespace = newLogger(cmd, &g.level), manifest.Defaults().Namespace
		return gateway.Run(cmd.Context(), g.Config)
	}
	cmd.AddCommand(newTunnelCommand())
	return cmd
}

func parseHost(text string) (string, error) {
	host, err := control.ParseHost(text)
	if err == nil && !expose.IsUsable(expose.Canonical(string(host))) {
		err = errors.New("no other machine can dial that: give a public or private IP address, or a DNS name")
	}
	return expose.Canonical(string(host)), err
}

func parseCount(text string) (int, error) {
	count, err := strconv.ParseUint(text, 10, 31)
	if err != nil || count == 0 {
		return 0, errors.New("not a count: give a whole number above zero")
	}
	return int(count), nil
}

func parseAnnotation(text string) (label, error) {
	key, value, ok := strings.Cut(text, "=")
	if !ok {
		return label{}, errors.New("not an annotation: write KEY=VALUE")
	}
	key, err := manifest.ParseQualifiedName(strings.TrimSpace(key))
	return label{key: key, value: strings.TrimSpace(value)}, err
}
