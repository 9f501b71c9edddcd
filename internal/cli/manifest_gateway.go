package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/pflag"

	"github.com/twillnet/twill/internal/kube/manifest"
)

// gatewayPrefix keeps a gateway's flags apart from a server's and an agent's.
const gatewayPrefix = "gateway-"

// addGatewayManifestFlags returns the function that completes s, once the flags are parsed.
func addGatewayManifestFlags(flags *pflag.FlagSet, s *manifest.Settings) (collect func() error) {
	var selector string
	g := &s.Gateway
	flags.BoolVar(&g.Enabled, "gateway", false, "also install the gateway, which exposes hosted control planes")
	flags.BoolVar(&s.NoNetwork, "gateway-only", false, "install the gateway and no pod network, for a cluster with another CNI")

	// These describe its objects, and the rest are its own.
	own := pflag.NewFlagSet("", pflag.ContinueOnError)
	own.Var(single(&g.Replicas, "count", parseCount), "replicas", "how many gateways run (default 2)")
	own.Var(single(&selector, "selector", func(text string) (_ string, err error) {
		g.Selector, err = manifest.ParseSelector(text)
		return text, err
	}), "selector", "the labels of the nodes that may run gateways")
	own.Var(single(&g.FrontType, "type", parseServiceType), "front-type", "the shared front's Service: LoadBalancer, NodePort or ClusterIP (default LoadBalancer)")
	own.Var(single(&g.FrontPort, "port", parsePort), "front-port", "the shared front's port for Tunneling (default 443)")
	own.BoolVar(&g.BoundSecrets, "bound-secrets", false, "give the gateway no rights to Secrets but those that you bind in a namespace")
	passedOn := pflag.NewFlagSet("", pflag.ContinueOnError)
	parsed := addGatewayFlags(passedOn)
	var passed passedFlags
	passedOn.VisitAll(func(flag *pflag.Flag) {
		f := &passedFlag{Value: flag.Value, name: flag.Name, toServer: true}
		f.takeOver(flag)
		passed = append(passed, f)
	})
	own.AddFlagSet(passedOn)
	var all []*pflag.Flag
	own.VisitAll(func(flag *pflag.Flag) {
		renamed := *flag
		renamed.Name = gatewayPrefix + flag.Name
		flags.AddFlag(&renamed)
		all = append(all, &renamed)
	})

	return func() (err error) {
		g.Enabled = g.Enabled || s.NoNetwork
		for _, flag := range all {
			if flag.Changed && !g.Enabled {
				return fmt.Errorf("--%s is for the gateway: add --gateway", flag.Name)
			}
		}
		if g.Flags, _, err = passed.collect(); err != nil {
			return err
		}
		if err := parsed.finish(); err != nil {
			return err
		}
		if parsed.Ports.Contains(g.FrontPort) {
			return fmt.Errorf("--gateway-front-port %d is in the port range %v: give one outside it", g.FrontPort, parsed.Ports)
		}
		// The chart reads these itself, for the shared front.
		annotations := map[string]any{}
		for key, value := range parsed.Annotations {
			annotations[key] = value
		}
		for name, value := range map[string]any{"service-annotation": annotations, "service-class": parsed.Class, "front-service": parsed.FrontService} {
			if g.Flags[name] != nil {
				g.Flags[name] = value
			}
		}
		return nil
	}
}

func parseServiceType(text string) (string, error) {
	for _, kind := range []string{"LoadBalancer", "NodePort", "ClusterIP"} {
		if strings.EqualFold(text, kind) {
			return kind, nil
		}
	}
	return "", errors.New("not a type of Service: use LoadBalancer, NodePort or ClusterIP")
}
