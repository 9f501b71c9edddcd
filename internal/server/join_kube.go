package server

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"go4.org/netipx"

	"github.com/twillnet/twill/internal/ipam"
	"github.com/twillnet/twill/internal/kube/kubeapi"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/registry"
)

// This file admits the machines that Kubernetes vouches for.

// allocationGrace is how long the controller manager may take to give a new Node its podCIDRs.
const allocationGrace = 10 * time.Second

// checkAccount returns nil if a service account token is that of the agent on a node.
func (s *Server) checkAccount(ctx context.Context, token string, name model.NodeName) error {
	if !s.config.InCluster {
		return registry.Refuse(registry.ReasonUnauthenticated, "this server runs on a host, and takes no service account tokens: join with --token")
	}
	if !s.follower.reviews.Allow() {
		return errors.New("the server is checking too many tokens just now")
	}
	node, err := s.follower.client.Load().Identify(ctx, token)
	switch {
	case errors.Is(err, kubeapi.ErrNotAnAgent):
		return registry.Refuse(registry.ReasonUnauthenticated, "%v: if the Node was deleted, restart its kubelet", err)
	case err == nil && node != name:
		return registry.Refuse(registry.ReasonUnauthenticated, "the token is for the node %s, and cannot speak for %s: leave --node-name as the manifest has it", node, name)
	}
	return err
}

// checkReturn returns nil if the Node of a machine that has departed is back.
func (s *Server) checkReturn(ctx context.Context, name model.NodeName) error {
	if s.follower == nil && s.isFollowed() {
		return errors.New("only a server that has --kubeconfig knows whether this machine's Node is back")
	}
	if s.follower == nil {
		return nil
	}
	if client := s.follower.client.Load(); client != nil {
		if _, found, err := client.Node(ctx, name); found || err != nil {
			return err
		}
	}
	return registry.Refuse(registry.ReasonNotYet, "the Node %s was deleted, and this machine rejoins when it is back: restart its kubelet or, if that needs twill to register, create the Node with kubectl", name)
}

func (s *Server) admitInCluster(ctx context.Context, n registry.Node, networks []model.Network) (_ registry.Node, err error) {
	vouched, name := n.Token == accountTokenID, n.Name
	defer func() {
		if vouched && errors.As(err, new(*registry.Refusal)) {
			s.follower.noteRefusal(name, err)
		}
	}()
	node, found, err := s.follower.client.Load().Node(ctx, name)
	if err != nil {
		return n, err
	}
	if !found {
		return n, registry.Refuse(registry.ReasonNotYet, "there is no Node %s: start its kubelet", name)
	}
	if n.Kube, n.Blocks = s.kubeOf(node, nil), node.PodCIDRs; len(n.Blocks) == 0 && s.mayYetGetPodCIDRs(node) {
		return n, errors.New("the Node has no spec.podCIDRs yet")
	}
	if s.mayYetGetFlannel(node) {
		return n, errors.New("flannel has not started on the new Node yet")
	}
	if n.Kube.Stage != "" {
		networks = withoutFlannel(networks)
	} else if err := checkNoFlannel(node, networks); err != nil {
		return n, err
	}
	if err := s.checkStrayBlocks(ctx, node); err != nil {
		return n, err
	}
	// The kubelet knows which machine the Node is: another key is a reinstalled one.
	if old, taken := s.registry.Named(name); taken && vouched && !old.IdentityKey.Equal(n.IdentityKey) {
		if err := s.registry.Depart(ctx, old); err != nil {
			return n, err
		}
	}
	return s.registry.Admit(ctx, n, hostNetworks(networks))
}

// checkStrayBlocks is for podCIDRs that lie in no pod range. Every node would route them
// to the applicant, and a kubelet can register its Node with any.
func (s *Server) checkStrayBlocks(ctx context.Context, applicant kubeapi.Node) error {
	strays := straysOf(applicant.PodCIDRs, s.registry.Layout().View().Pods)
	if len(strays) == 0 {
		return nil
	}
	nodes, known := s.follower.nodes()
	if !known {
		return errors.New("the server has not read the Nodes yet")
	}
	apiServers, err := s.follower.client.Load().Endpoints(ctx)
	if err != nil {
		return err
	}
	owners := map[string][]netip.Addr{}
	for _, endpoint := range apiServers {
		owners["an API server"] = append(owners["an API server"], endpoint.Addr())
	}
	for name, node := range nodes {
		owners["the Node "+string(name)] = slices.Concat(node.Internal, node.External)
	}
	for _, server := range s.registry.Servers() {
		for _, host := range server.Hosts {
			if addr, err := netip.ParseAddr(host); err == nil {
				owner := "the server " + string(server.Name)
				owners[owner] = append(owners[owner], addr)
			}
		}
	}
	for _, owner := range slices.Sorted(maps.Keys(owners)) {
		if i := slices.IndexFunc(owners[owner], func(addr netip.Addr) bool { return model.Covers(strays, addr) }); i >= 0 {
			return registry.Refuse(registry.ReasonNotYet, "the Node's spec.podCIDRs cover %s, an address of %s: change that address, or delete and recreate the Node %s", owners[owner][i], owner, applicant.Name)
		}
	}
	return checkOrigin(strays, s.registry.Layout(), nodes)
}

// checkOrigin lets a private block pass unexplained only while no range is known.
func checkOrigin(strays []netip.Prefix, layout registry.Layout, nodes map[model.NodeName]kubeapi.Node) error {
	i := layout.Find(ipam.DefaultRangeName)
	rangeIsKnown := i >= 0 && len(layout.Ranges[i].Pools) > 0
	for _, block := range strays {
		switch isPublic := model.IsPublic(block.Addr()) || model.IsPublic(netipx.PrefixLastIP(block)); {
		case isBesideControlPlane(block, nodes):
		case rangeIsKnown:
			return registry.Refuse(registry.ReasonNotYet, "the Node's spec.podCIDRs have %s, which is in no pod range: delete the Node, and let it register again without them", block)
		case isPublic:
			return registry.Refuse(registry.ReasonNotYet, "the Node's spec.podCIDRs have %s, which is public and in no pod range: if that is meant, give the servers the controller manager's --cluster-cidr", block)
		}
	}
	return nil
}

// isBesideControlPlane reports whether a block is in the /16 or /48 of one that is to be believed.
func isBesideControlPlane(block netip.Prefix, nodes map[model.NodeName]kubeapi.Node) bool {
	around := netip.PrefixFrom(block.Addr(), 48)
	if block.Addr().Is4() {
		around = netip.PrefixFrom(block.Addr(), 16)
	}
	for _, node := range nodes {
		if node.ControlPlane && slices.ContainsFunc(node.PodCIDRs, func(p netip.Prefix) bool { return p.Bits() == block.Bits() && around.Overlaps(p) }) {
			return true
		}
	}
	return false
}

// mayYetGetPodCIDRs waits a little for an allocator that other Nodes have.
func (s *Server) mayYetGetPodCIDRs(applicant kubeapi.Node) bool {
	if s.config.FillPodCIDRs || time.Since(applicant.Created) > allocationGrace {
		return false
	}
	nodes, _ := s.follower.nodes() // until they are known, the registry gives out no block
	for _, other := range nodes {
		if len(other.PodCIDRs) > 0 {
			return true
		}
	}
	return false
}
