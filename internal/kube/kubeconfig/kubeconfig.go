// Package kubeconfig reads and writes kubeconfigs. Only Prove contacts what one names.
package kubeconfig

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"

	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"

	"github.com/twillnet/twill/internal/kube/objects"
)

// APIServer returns the HOST:PORT that kubectl would use with these values of --kubeconfig and
// --context. It returns "" if there is none, or if the address is of no use to another machine.
func APIServer(path, context string) (string, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = path
	rules.MigrationRules = nil // they write files
	config, err := rules.Load()
	if err != nil {
		return "", fmt.Errorf("cannot read the kubeconfig (%s): name another with --kubeconfig, or %s for none", objects.WithoutSecrets(err), os.DevNull)
	}
	if context = cmp.Or(context, config.CurrentContext); context == "" {
		return "", nil
	}
	cluster, err := clusterOf(config, context)
	if err != nil {
		return "", fmt.Errorf("%w, or name another file with --kubeconfig", err)
	}
	u, err := parseServer(config.Clusters[cluster].Server)
	if err != nil {
		return "", err
	}
	host := strings.ToLower(u.Hostname())
	if !isDirect(u) || isLocal(host) {
		return "", nil
	}
	return net.JoinHostPort(host, cmp.Or(u.Port(), "443")), nil
}

func contextNames(config *api.Config) string {
	return cmp.Or(strings.Join(slices.Sorted(maps.Keys(config.Contexts)), ", "), "none")
}

func clusterOf(config *api.Config, context string) (string, error) {
	chosen := config.Contexts[context]
	if chosen == nil {
		return "", fmt.Errorf("the kubeconfig has no context %q: give --context one that it has (%s)", context, contextNames(config))
	}
	if config.Clusters[chosen.Cluster] == nil {
		return "", fmt.Errorf("the kubeconfig has no cluster %q, which its context %q names: correct it, or choose another with --context", chosen.Cluster, context)
	}
	return chosen.Cluster, nil
}

func parseServer(server string) (*url.URL, error) {
	if server = strings.TrimSpace(server); !strings.Contains(server, "://") {
		server = "https://" + server
	}
	u, err := url.Parse(server)
	if err == nil && u.Port() != "" {
		_, err = strconv.ParseUint(u.Port(), 10, 16)
	}
	if err != nil { // not quoted, as it may hold a password
		return nil, errors.New("the kubeconfig's server is not a URL: write it as https://HOST:PORT")
	}
	return u, nil
}

// isDirect is false with plain HTTP or a path, where the host is a proxy, such as kubectl's or Rancher's.
func isDirect(server *url.URL) bool {
	return server.Scheme == "https" && strings.Trim(server.Path, "/") == ""
}

func isLocal(host string) bool {
	if addr, err := netip.ParseAddr(host); err == nil {
		return !addr.Unmap().IsGlobalUnicast()
	}
	return host == "" || strings.HasSuffix("."+strings.TrimSuffix(host, "."), ".localhost")
}
