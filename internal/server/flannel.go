package server

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/ipam"
	"github.com/twillnet/twill/internal/kube/kubeapi"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/registry"
)

// This file is the servers' part in taking a cluster over from flannel.

// flannelGrace is how long flanneld may take to start on a new Node, its image's download included.
const flannelGrace = 2 * time.Minute

// stageOf goes by the Node's label. Annotations alone prove nothing without the flag, as flannel leaves them behind.
func (s *Server) stageOf(node kubeapi.Node) model.Stage {
	if !s.config.InCluster {
		return "" // on hosts, twill's blocks are not the Nodes'
	}
	stage := model.ParseStage(node.Labels[model.StageLabel])
	if stage == "" && node.Flannel.Backend != "" && (s.config.FromFlannel || s.standsBy(node)) {
		return model.StageStandby
	}
	return stage
}

// standsBy keeps a manifest that forgets the flag from taking all such nodes from flannel at once.
func (s *Server) standsBy(node kubeapi.Node) bool {
	member, _ := s.registry.Named(node.Name)
	return member.Kube.UID == node.UID && member.Kube.Stage == model.StageStandby
}

// checkNoFlannel comes before the general advice to remove a link that is in the way, which would cut off flannel's pods.
func checkNoFlannel(node kubeapi.Node, networks []model.Network) error {
	for _, n := range networks {
		if node.Flannel.Backend != "" && flannel.IsLink(n.Link) && slices.ContainsFunc(node.PodCIDRs, n.Prefix.Overlaps) {
			return registry.Refuse(registry.ReasonInvalid, "flannel has this node's range, on %.32q: to replace a flannel that runs, start with 'twill migrate plan'; if it has been removed, reboot the node", n.Link)
		}
	}
	return nil
}

// settingsOf adds what a migrating Node has told flannel.
func (s *Server) settingsOf(node kubeapi.Node) model.Settings {
	if s.stageOf(node) == "" {
		return node.Settings
	}
	settings := node.Flannel.Flags(node.Settings)
	maps.Copy(settings, node.Settings)
	return settings
}

// isMigrating reports whether flannel still works on any Node.
func (s *Server) isMigrating() bool {
	nodes, _ := s.follower.nodes()
	for _, node := range nodes {
		if s.stageOf(node).HasFlannel() {
			return true
		}
	}
	return false
}

// mayYetGetFlannel waits for flanneld on a new Node, which would otherwise find twill in its place.
func (s *Server) mayYetGetFlannel(applicant kubeapi.Node) bool {
	return s.config.FromFlannel && s.stageOf(applicant) == "" && time.Since(applicant.Created) < flannelGrace && s.isMigrating()
}

// checkNewRange keeps out a range that flannel would neither route nor spare its masquerade.
func (s *Server) checkNewRange(name string) error {
	if name != ipam.DefaultRangeName && s.isMigrating() {
		return registry.Refuse(registry.ReasonInvalid, "flannel still runs, and knows only its own range: this one is accepted after 'twill migrate finish'")
	}
	return nil
}

// withoutFlannel leaves out the networks on flannel's links, which are the pods' own.
func withoutFlannel(networks []model.Network) []model.Network {
	return slices.DeleteFunc(slices.Clone(networks), func(n model.Network) bool { return flannel.IsLink(n.Link) })
}

// overwritesOf returns the public addresses that a migrating Node has had flannel advertise.
func (s *Server) overwritesOf(node kubeapi.Node) []netip.Addr {
	if s.stageOf(node) == "" {
		return nil
	}
	return node.Flannel.Overwrites
}

// standbyCondition takes back what twill has said of a Node whose pods are flannel's, and says nothing else.
func standbyCondition(node kubeapi.Node) kubeapi.Condition {
	if !strings.HasPrefix(node.Network.Reason, reasonPrefix) {
		return kubeapi.Condition{}
	}
	return kubeapi.Condition{Reason: reasonPrefix + "StandsBy", Message: "flannel serves this node's pods"}
}
