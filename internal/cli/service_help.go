package cli

import (
	"github.com/spf13/cobra"

	"github.com/twillnet/twill/internal/service"
)

// describeService names and groups the commands that only Windows has. It is built everywhere,
// so that the reference, which is generated on Linux, has the same words.
func describeService(agent, kubeProxy, uninstall *cobra.Command) *cobra.Command {
	agent.Use, agent.Short = "agent", "Run 'twill agent' as the service "+service.Agent.Name
	agent.Example = "  twill service install agent --server https://203.0.113.7:7350 --token TW1..."
	kubeProxy.Short, kubeProxy.Long = "Run 'twill kube-proxy' as the service "+service.KubeProxy.Name, ""
	kubeProxy.Example = "  twill service install kube-proxy -- --enable-dsr=true"
	uninstall.Use, uninstall.Short = "uninstall [agent|kube-proxy]", "Stop and remove one service or both; the network and the state stay"
	return group("service", "Run twill as a Windows service (only on Windows)",
		group("install", "Start a command now, at each boot and after a failure; run it again to change the flags", agent, kubeProxy), uninstall)
}
