package kubeapi

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"

	"github.com/twillnet/twill/internal/kube/objects"
	"github.com/twillnet/twill/internal/model"
)

// This file asks where the API servers are, and what they are called.

const usualPort = 6443

var endpointSlices = schema.GroupVersionResource{Group: "discovery.k8s.io", Version: "v1", Resource: "endpointslices"}

// Endpoints returns the addresses that the API servers advertise.
func (c *Client) Endpoints(ctx context.Context) (addrs []netip.AddrPort, err error) {
	slice, err := objects.Get[struct {
		Endpoints []struct{ Addresses []netip.Addr }
		Ports     []struct{ Port uint16 }
	}](ctx, c.api.Resource(endpointSlices).Namespace("default"), "kubernetes")
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("read the API servers' addresses: %w", err)
	}
	port := uint16(usualPort)
	if len(slice.Ports) > 0 {
		port = slice.Ports[0].Port // the API server's own comes first
	}
	for _, endpoint := range slice.Endpoints {
		for _, addr := range endpoint.Addresses {
			addrs = append(addrs, netip.AddrPortFrom(addr, port))
		}
	}
	return addrs, nil
}

// ServiceAddress returns that of the Service kubernetes, or zero if there is none.
func (c *Client) ServiceAddress(ctx context.Context) (netip.AddrPort, error) {
	service, err := objects.Get[struct{ Spec struct{ ClusterIP string } }](ctx, c.api.Resource(core("services")).Namespace("default"), "kubernetes")
	if err != nil && !apierrors.IsNotFound(err) {
		return netip.AddrPort{}, fmt.Errorf("read the Service kubernetes: %w", err)
	}
	if addr, err := netip.ParseAddr(service.Spec.ClusterIP); err == nil {
		return netip.AddrPortFrom(addr, model.APIServicePort), nil
	}
	return netip.AddrPort{}, nil
}

// DNSAddress returns that of the Service in kube-system that takes DNS, or zero if there is none.
func (c *Client) DNSAddress(ctx context.Context) (found netip.AddrPort, _ error) {
	type port struct {
		Port     uint16
		Protocol string
	}
	services, err := objects.List[struct {
		Metadata struct{ Labels map[string]string }
		Spec     struct {
			ClusterIP string
			Ports     []port
		}
	}](ctx, c.api.Resource(core("services")).Namespace("kube-system"), "")
	for _, s := range services {
		addr, parseErr := netip.ParseAddr(s.Spec.ClusterIP)
		if parseErr == nil && slices.Contains(s.Spec.Ports, port{model.DNSPort, "UDP"}) {
			if found = netip.AddrPortFrom(addr, model.DNSPort); s.Metadata.Labels["k8s-app"] == "kube-dns" {
				break
			}
		}
	}
	return found, err
}

// CertificateNames returns the addresses and names in the API server's certificate,
// less the names that mean something only inside a cluster or on one host.
func (c *Client) CertificateNames(ctx context.Context) (names []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	client, err := rest.HTTPClientFor(c.config)
	if err != nil {
		return nil, err
	}
	defer client.CloseIdleConnections()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, c.config.Host+"/version", nil)
	if err != nil {
		return nil, err
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, fmt.Errorf("read the API server's certificate: %w", err)
	}
	defer response.Body.Close()
	if _, _ = io.Copy(io.Discard, response.Body); response.TLS == nil {
		return nil, nil
	}
	leaf := response.TLS.PeerCertificates[0]
	for _, ip := range leaf.IPAddresses {
		names = append(names, ip.String())
	}
	return append(names, slices.DeleteFunc(slices.Clone(leaf.DNSNames), func(name string) bool {
		return slices.Contains([]string{"localhost", "kubernetes", "kubernetes.default"}, name) || strings.HasPrefix(name, "*") || strings.Contains(name+".", ".svc.")
	})...), nil
}
