//go:build linux

package kube

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"github.com/twillnet/twill/lab"
)

// Get asks this very API server, from its own host. See [Cluster.GetFrom].
func (a *APIServer) Get(into any, path string) error {
	return a.cluster.GetFrom(a.Host, netip.AddrPortFrom(a.Addr, APIPort), into, path)
}

// GetFrom asks for a path at an address as an administrator, on a new connection and at far less
// cost than kubectl. Unless into is nil, it decodes the JSON.
func (c *Cluster) GetFrom(from lab.Source, at netip.AddrPort, into any, path string) error {
	request, err := http.NewRequest(http.MethodGet, "https://"+at.String()+path, nil)
	if err != nil {
		return err
	}
	return c.do(from, request, 3*time.Second, into)
}

// Send is a request with a body, from the API server's host. PATCH applies it, whether it is YAML or JSON.
func (c *Cluster) Send(method, path, body string) error {
	kind := "application/yaml"
	if method == http.MethodPatch {
		kind, path = "application/apply-patch+yaml", path+"?fieldManager=lab&force=true"
	}
	request, err := http.NewRequest(method, URL(c.APIServers[0].Addr)+path, strings.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", kind)
	return c.do(c.Host, request, Patience, nil)
}

func (c *Cluster) do(from lab.Source, request *http.Request, timeout time.Duration, into any) error {
	config := &tls.Config{RootCAs: x509.NewCertPool(), Certificates: []tls.Certificate{c.AdminCertificate()}}
	config.RootCAs.AddCert(c.keyPair("ca").Leaf)
	client := http.Client{Timeout: timeout, Transport: &http.Transport{DialContext: from.Net().DialContext, TLSClientConfig: config, DisableKeepAlives: true}}
	response, err := client.Do(request)
	if err != nil {
		return fmt.Errorf("from %s: %w", from.Net().Name, err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	switch {
	case err == nil && response.StatusCode >= http.StatusMultipleChoices:
		return fmt.Errorf("%s answered %s for %s: %s", request.Host, response.Status, request.URL.RequestURI(), body)
	case err == nil && into != nil:
		return json.Unmarshal(body, into)
	}
	return err
}

// APIService returns the address of the Service "kubernetes".
func (c *Cluster) APIService() netip.AddrPort { return netip.AddrPortFrom(c.serviceAddr(1), 443) }
