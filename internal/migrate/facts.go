// Package migrate judges a cluster's way from flannel to twill: what each step will do, and
// whether it is safe. It does no I/O.
package migrate

import (
	"net/netip"

	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/model"
)

// Facts are what was read of a cluster.
type Facts struct {
	// Nodes are in order of name.
	Nodes   []Node
	Daemons []Daemon
	// FlannelPods counts flanneld's own pods, which outlive their DaemonSet for a moment.
	FlannelPods int
	// NetConf is the text of net-conf.json, found at NetConfSource. Both are empty if there is none.
	NetConf, NetConfSource string
	// PodRanges are those that Kubernetes tells of, at PodRangesSource.
	PodRanges       []netip.Prefix
	PodRangesSource string
	ServiceRanges   []netip.Prefix
	Policies        int
}

// Node is a Kubernetes Node.
type Node struct {
	Name                        model.NodeName
	PodCIDRs                    []netip.Prefix
	Windows, ControlPlane, Lost bool
	// Label is the value of model.StageLabel, as it was written.
	Label    string
	Flannel  flannel.Lease
	Settings model.Settings
	// K3s is nil unless it is a k3s server.
	K3s *K3s
	// Agent is nil until twill's has joined.
	Agent *Agent
}

// K3s says which of its own parts a k3s server runs on all nodes.
type K3s struct{ Flannel, Policy bool }

// Agent is what a node's TwillNode says.
type Agent struct {
	Connected, Ready bool
	Problems         []string
	Migration        model.Migration
}

// Daemon is a DaemonSet of a pod network.
type Daemon struct {
	Namespace, Name string
	// Canal has both flannel and Calico.
	Flannel, Calico bool
	// Masquerades is flanneld's --ip-masq.
	Masquerades bool
	// Twill says that it is twill's servers', and FromFlannel that they have that flag.
	Twill, FromFlannel bool
}

func (d Daemon) String() string { return d.Namespace + "/" + d.Name }

// stage is the one that the Node asks for, of a twill that has --from-flannel.
func (n Node) stage() model.Stage {
	stage := model.ParseStage(n.Label)
	if stage == "" && n.Flannel.Backend != "" {
		return model.StageStandby
	}
	return stage
}

// Reached reports whether the node's agent has taken up a stage.
func (n Node) Reached(stage model.Stage) bool {
	return n.Agent != nil && n.Agent.Connected && n.Agent.Migration.Stage == stage
}

func (f Facts) daemon(is func(Daemon) bool) (Daemon, bool) {
	for _, d := range f.Daemons {
		if is(d) {
			return d, true
		}
	}
	return Daemon{}, false
}

func (f Facts) flannelDaemon() (Daemon, bool) {
	return f.daemon(func(d Daemon) bool { return d.Flannel })
}
func (f Facts) twillDaemon() (Daemon, bool) { return f.daemon(func(d Daemon) bool { return d.Twill }) }

// names returns those of the nodes that pass a test.
func (f Facts) names(test func(Node) bool) (names []model.NodeName) {
	for _, n := range f.Nodes {
		if test(n) {
			names = append(names, n.Name)
		}
	}
	return names
}

func (f Facts) at(stage model.Stage) []model.NodeName {
	return f.names(func(n Node) bool { return n.stage() == stage })
}

func (f Facts) isK3s() bool { return len(f.names(func(n Node) bool { return n.K3s != nil })) > 0 }

// k3sWithFlannel are the servers that still have all nodes run it.
func (f Facts) k3sWithFlannel() []model.NodeName {
	return f.names(func(n Node) bool { return n.K3s != nil && n.K3s.Flannel })
}

func (f Facts) flannelRuns() bool {
	_, found := f.flannelDaemon()
	return found || f.FlannelPods > 0 || len(f.k3sWithFlannel()) > 0
}
