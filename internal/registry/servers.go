package registry

import (
	"cmp"
	"context"
	"reflect"

	"github.com/twillnet/twill/internal/model"
)

// Server is what a server says of itself.
type Server struct {
	model.Server
	Version string `json:"version,omitempty"`
	Flags   Flags  `json:"flags,omitzero"`
}

// Flags are those of a server's that concern every node. An agent may take its view
// from any server, so each server passes on those of all.
type Flags struct {
	Trust model.Trust `json:"trust,omitzero"`
	// Follows says that it follows a Kubernetes cluster, and Policies that it serves its NetworkPolicies.
	Follows       bool                 `json:"follows,omitempty"`
	Policies      bool                 `json:"policies,omitempty"`
	CarriedPorts  []uint16             `json:"carriedPorts,omitempty"`
	APIServers    []model.HostPort     `json:"apiServers,omitempty"`
	BalancedPorts []model.BalancedPort `json:"balancedPorts,omitempty"`
	// IsNode says that the member of its name runs on its host.
	IsNode bool `json:"isNode,omitempty"`
}

// Servers lists those that have announced themselves, by name.
func (r *Registry) Servers() []Server {
	return r.servers.sorted(func(a, b Server) int { return cmp.Compare(a.Name, b.Name) })
}

// Directory returns where the servers may be reached.
func (r *Registry) Directory() (servers []model.Server) {
	for _, s := range r.Servers() {
		servers = append(servers, s.Server)
	}
	return servers
}

// SetServer records what a server says of itself, if that is news.
func (r *Registry) SetServer(ctx context.Context, s Server) error {
	return retry(func() error {
		old, _ := r.servers.get(string(s.Name))
		if reflect.DeepEqual(old.value, s) {
			return nil
		}
		return r.servers.put(ctx, string(s.Name), s, old.version)
	})
}

// RemoveServer forgets a server. One that still runs announces itself again.
func (r *Registry) RemoveServer(ctx context.Context, name model.NodeName) error {
	return retry(func() error {
		if old, ok := r.servers.get(string(name)); ok {
			return r.servers.remove(ctx, string(name), old.version)
		}
		return nil
	})
}
