package cli

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/twillnet/twill/internal/control"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/server"
)

func addKubeFlags(flags *pflag.FlagSet, c *server.Config) {
	flags.Var(single(&c.Kubeconfig, "file", parsePath), "kubeconfig", "follow this cluster's Nodes and report on them; neither the file nor the cluster need exist yet")
	flags.BoolVar(&c.InCluster, "in-cluster", false, "run in a pod of 'twill manifest', with the state in the Kubernetes API")
	flags.Var(list(&c.APIServers, "host:port", parseAPIServer), "apiserver", "an API server, for the nodes' balancers; servers in the cluster may be reached there too; can be repeated")
	flags.Var(list(&c.BalancedPorts, "local:port", parseBalancedPort), "balance-port", "balance a port on each node's loopback over one on the API servers' hosts, as in 7444:9345; can be repeated")
	flags.BoolVar(&c.FillPodCIDRs, "fill-pod-cidrs", false, "write each node's first blocks to its Node's spec.podCIDRs; only where Kubernetes allocates none")
	flags.BoolVar(&c.FromFlannel, "from-flannel", false, "install beside a running flannel, and leave each node to it until 'twill migrate switch'")
	flags.BoolVar(&c.DisablePolicy, "disable-network-policy", false, "leave NetworkPolicy to another program")
	flags.Var(list(&c.CarriedPorts, "port", parsePort), "carry-port", "a TCP port that goes to Nodes' private InternalIPs over the mesh, besides the kubelet's; can be repeated")
}

func checkKubeFlags(c server.Config, node model.NodeName) error {
	switch {
	case c.InCluster && c.Kubeconfig != "":
		return errors.New("--in-cluster is for a pod, and --kubeconfig for a host: use one")
	case c.InCluster && !c.Join.Server.IsZero():
		return errors.New("--in-cluster servers meet in the Kubernetes API: leave out --server")
	case c.InCluster && node == "":
		return errors.New("--in-cluster needs to know its Node: add --node-name")
	case len(c.CarriedPorts) > 0 && !c.InCluster && c.Kubeconfig == "":
		return errors.New("--carry-port needs the Nodes' addresses: add --kubeconfig")
	case !c.InCluster && slices.Contains(c.CarriedPorts, c.StorePort):
		return fmt.Errorf("--carry-port %d is the port between servers, which must not depend on the mesh: leave it out", c.StorePort)
	case c.FromFlannel && !c.InCluster:
		return errors.New("--from-flannel keeps the Nodes' ranges, which twill does only in the cluster: give it to 'twill manifest', as 'twill migrate plan' shows")
	case c.FillPodCIDRs && !c.InCluster && c.Kubeconfig == "":
		return errors.New("--fill-pod-cidrs writes to the Nodes: add --kubeconfig")
	}
	return checkAPIFlags(c.APIServers, c.BalancedPorts, c.Port)
}

// parseAPIServer also takes a kubeconfig's URL, and a host alone.
func parseAPIServer(text string) (model.HostPort, error) {
	const usualPort = 6443
	text = strings.TrimSuffix(strings.TrimPrefix(strings.ToLower(text), "https://"), "/")
	hostText, portText, err := net.SplitHostPort(text)
	if err != nil {
		hostText, portText = text, strconv.Itoa(usualPort)
	}
	host, err := control.ParseHost(hostText)
	port, portErr := parsePort(portText)
	if err != nil || portErr != nil {
		return model.HostPort{}, errors.New("not an API server's address: write one such as 203.0.113.7:6443")
	}
	return model.HostPort{Host: string(host), Port: port}, nil
}
