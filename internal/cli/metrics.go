package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/twillnet/twill/internal/control"
	"github.com/twillnet/twill/internal/metrics"
	"github.com/twillnet/twill/internal/model"
)

const (
	metricsFlag = "metrics-address"
	metricsKind = "[host:]port"
)

// metricsAddress is zero for none. An empty host is every address.
type metricsAddress struct {
	host string
	port uint16
}

func (a metricsAddress) String() string {
	if a.port == 0 {
		return ""
	}
	return net.JoinHostPort(a.host, strconv.Itoa(int(a.port)))
}

// parseMetricsAddress also takes the URL that Prometheus shows. Empty text turns off what a config file has turned on.
func parseMetricsAddress(text string) (a metricsAddress, err error) {
	if text == "" {
		return a, nil
	}
	text = strings.TrimSuffix(strings.TrimSuffix(strings.TrimPrefix(strings.ToLower(text), "http://"), "/"), "/metrics")
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		host, port = "", text
	}
	a.port, err = parsePort(port)
	if addr, _ := netip.ParseAddr(host); err == nil && host != "" && !addr.IsUnspecified() {
		var parsed control.Host
		parsed, err = control.ParseHost(host)
		a.host = string(parsed)
	}
	if err != nil {
		return metricsAddress{}, errors.New("not an address to listen at: write one such as 127.0.0.1:7355, or 7355 for every address")
	}
	return a, nil
}

func addMetricsFlag(flags *pflag.FlagSet, a *metricsAddress) {
	flags.Var(single(a, metricsKind, parseMetricsAddress), metricsFlag, "where to serve /metrics, /healthz and /readyz, to anybody who can connect (default: nowhere)")
}

// checkMetricsPort holds a port against those of the flags that name TCP ports. Whichever was opened second would blame another program.
func checkMetricsPort(flags *pflag.FlagSet, name string, a metricsAddress) error {
	if a.port == model.ForwardPort {
		return fmt.Errorf("--%s has the port %d, at which nodes forward to API servers: choose another", name, a.port)
	}
	for _, other := range []string{"port", "balancer-port", "store-port"} {
		if flag := flags.Lookup(other); flag != nil && flag.Value.String() == strconv.Itoa(int(a.port)) {
			return fmt.Errorf("--%s and --%s both have the port %d: give them different ports", other, name, a.port)
		}
	}
	return nil
}

// endpointKey finds the endpoint in a command's context. There is one for all the starts of a daemon.
type endpointKey struct{}

// withEndpoint returns a context whose endpoint serves nothing yet, and the function that closes that.
func withEndpoint(ctx context.Context) (context.Context, func()) {
	endpoint := new(metrics.Endpoint)
	return context.WithValue(ctx, endpointKey{}, endpoint), endpoint.Close
}

func endpointOf(ctx context.Context) *metrics.Endpoint {
	endpoint, _ := ctx.Value(endpointKey{}).(*metrics.Endpoint)
	return cmp.Or(endpoint, new(metrics.Endpoint))
}

func (a metricsAddress) listen(ctx context.Context) error {
	if err := endpointOf(ctx).Listen(a.String()); err != nil {
		return fmt.Errorf("cannot serve metrics at %s (%w): give --%s a free port, and an address that this machine has", a, cmp.Or(errors.Unwrap(err), err), metricsFlag)
	}
	return nil
}
