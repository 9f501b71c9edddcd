package server

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/registry"
)

// Nodes lists the members.
func (s *Server) Nodes(context.Context) ([]admin.Node, error) {
	nodes := []admin.Node{}
	for _, n := range s.registry.Nodes() {
		state := s.hub.state(n.ID())
		nodes = append(nodes, admin.Node{
			Name: n.Name, ID: n.ID(), Connected: state.connected, Addresses: n.View().Addresses, Blocks: n.Blocks,
			Endpoint: state.presence.Endpoint(), NAT: state.presence.NAT, Relay: n.Profile.Relay,
			Version: n.Profile.Version, Token: n.Token, Joined: n.Joined, Labels: n.Labels(),
		})
	}
	return nodes, nil
}

// DeleteNode removes a member and bans its key.
func (s *Server) DeleteNode(ctx context.Context, name model.NodeName) (admin.Deletion, error) {
	if s.config.InCluster {
		return admin.Deletion{}, fmt.Errorf("in a cluster, the Nodes decide who is a member: run 'kubectl delete node %s'", name)
	}
	if slices.ContainsFunc(s.registry.Servers(), func(other registry.Server) bool {
		return other.Name == name && other.Name != s.name && other.Flags.IsNode
	}) {
		return admin.Deletion{}, fmt.Errorf("%s is a server's own node, and the server would stop with it: run 'twill delete server %[1]s' first", name)
	}
	if name == s.config.OwnNode {
		return admin.Deletion{}, fmt.Errorf("%s is this server's own node: restart the server with --disable-agent, and then delete it", name)
	}
	n, err := s.registry.Delete(ctx, name)
	if err != nil {
		return admin.Deletion{}, err
	}
	s.log.Info("node deleted", "node", name)
	return admin.Deletion{Name: name, Token: n.Token, TokenStillAdmits: s.registry.Admits(n.Token, time.Now())}, nil
}
