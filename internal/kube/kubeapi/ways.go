package kubeapi

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/url"
	"slices"
	"sync"
	"time"

	"k8s.io/client-go/rest"

	"github.com/twillnet/twill/internal/stagger"
)

// This file finds a way to the API server from a pod, before kube-proxy runs.

// ways are the addresses at which the API server may be.
type ways struct {
	// check makes sure that it is the cluster's API server that has answered.
	check func(context.Context, net.Conn) error

	mu sync.Mutex
	// addresses has the one that last worked first.
	addresses []string
}

func (w *ways) dial(ctx context.Context, network, _ string) (net.Conn, error) {
	w.mu.Lock()
	addresses := slices.Clone(w.addresses)
	w.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	dialer := net.Dialer{KeepAlive: 15 * time.Second}
	i, failures := stagger.First(ctx, len(addresses), 200*time.Millisecond, func(ctx context.Context, i int) error {
		conn, err := dialer.DialContext(ctx, network, addresses[i])
		if err != nil {
			return err
		}
		defer conn.Close()
		return w.check(ctx, conn)
	})
	if i < 0 {
		return nil, errors.Join(failures...)
	}
	w.mu.Lock()
	w.addresses = slices.Concat(addresses[i:i+1], addresses[:i], addresses[i+1:])
	w.mu.Unlock()
	return dialer.DialContext(ctx, network, addresses[i])
}

// verifier returns a function that checks a connection's certificate as config does.
func verifier(config *rest.Config) (func(context.Context, net.Conn) error, error) {
	settings, err := rest.TLSConfigFor(config)
	if err != nil {
		return nil, err
	}
	server, err := url.Parse(config.Host)
	if err != nil {
		return nil, err
	}
	settings.ServerName = server.Hostname()
	return func(ctx context.Context, conn net.Conn) error {
		return tls.Client(conn, settings).HandshakeContext(ctx)
	}, nil
}
