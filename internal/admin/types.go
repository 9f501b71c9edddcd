// Package admin is the API on a running twill's root-only control socket. Its
// types are also the JSON that commands print, so fields are only ever added.
package admin

import (
	"context"
	"net/netip"
	"time"

	"github.com/twillnet/twill/internal/api/v1alpha1"
	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/pki"
)

// SocketName is the control socket's name in the data directory.
const SocketName = "control.sock"

// Agent is what a node answers.
type Agent interface {
	Status(context.Context) (Status, error)
	Ping(context.Context, model.NodeName) (PingResult, error)
	Greet(ctx context.Context, serverName string) ([]Greeting, error)
	Examine(context.Context) (diagnose.Exam, error)
}

// Server is what a server answers.
type Server interface {
	// Obstacle says why none of the calls after Ask may be made, or is nil.
	Obstacle() error
	Problems() []string
	Overview() diagnose.Cluster
	Ask(context.Context, Question) (Answer, error)

	Servers(context.Context) ([]ServerInfo, error)
	DeleteServer(context.Context, model.NodeName) (ServerRemoval, error)
	SaveSnapshot(ctx context.Context, keep bool) (Snapshot, error)
	Nodes(context.Context) ([]Node, error)
	DeleteNode(context.Context, model.NodeName) (Deletion, error)
	ClusterCIDRs(context.Context) ([]v1alpha1.ClusterCIDR, error)
	Apply(context.Context, []v1alpha1.ClusterCIDR) ([]Applied, error)
	DeleteClusterCIDR(ctx context.Context, name string) (Retirement, error)
	Explain(context.Context, Traffic) (Explanation, error)
	Tokens(context.Context) ([]Token, error)
	CreateToken(context.Context, TokenRequest) (Token, error)
	RotateToken(context.Context, TokenRequest) (Token, error)
	RevokeToken(context.Context, pki.TokenID) (pki.TokenID, error)
}

// Status is the state of one process.
type Status struct {
	// Ready says that pods can start. On a server with no agent, it says that the server has joined.
	Ready   bool   `json:"ready"`
	Version string `json:"version"`

	// InPod says that a kubelet starts the agent, and so must not depend on it.
	InPod bool `json:"inPod,omitempty"`

	Node      model.NodeName `json:"node"`
	Addresses []netip.Addr   `json:"addresses"`
	Blocks    []netip.Prefix `json:"blocks"`
	// Closed are those of Blocks that take no new pods.
	Closed []ClosedBlock `json:"closedBlocks,omitempty"`
	Pods   int           `json:"pods"`
	// MTU is what new pods get.
	MTU        int               `json:"mtu,omitempty"`
	Engine     string            `json:"engine,omitempty"`
	NAT        model.NATKind     `json:"nat,omitempty"`
	Candidates []model.Candidate `json:"candidates,omitempty"`
	// CertificateExpires is when the node's certificate runs out unless renewed.
	CertificateExpires time.Time `json:"certificateExpires,omitzero"`
	// Repairs counts, by kind, what other software has changed and this run has put back.
	Repairs map[string]int `json:"repairs,omitempty"`
	// Problems are what keeps the node from working fully.
	Problems []string `json:"problems,omitempty"`

	// Overlay and Lacks are a Windows node's. Lacks lists what a Linux node has and it does not.
	Overlay *Overlay `json:"overlay,omitempty"`
	Lacks   []string `json:"lacks,omitempty"`

	// Migration is zero unless the node runs flannel, or has.
	Migration model.Migration `json:"migration,omitzero"`

	// Policy is nil unless the node enforces NetworkPolicy.
	Policy *Policy `json:"policy,omitempty"`

	// Balancer has the API servers' own port first.
	Balancer []BalancedPort `json:"balancer,omitempty"`

	Servers []ServerLink `json:"servers"`
	Relays  []Relay      `json:"relays"`
	Peers   []Peer       `json:"peers"`
}

// Overlay is a Windows node's HNS network.
type Overlay struct {
	// Network and SourceVIP are for kube-proxy, which must start again when ID changes.
	Network   string     `json:"network"`
	ID        string     `json:"id"`
	SourceVIP netip.Addr `json:"sourceVIP"`
	// Address is the outer one of its VXLAN.
	Address netip.Addr `json:"address"`
	// Carrier is the Linux neighbour that takes its traffic to and from the mesh.
	Carrier model.NodeName `json:"carrier,omitempty"`
}

// ServerLink is an agent's session with a server.
type ServerLink struct {
	Name      model.NodeName `json:"name,omitempty"`
	Address   string         `json:"address"`
	Connected bool           `json:"connected"`
	// Primary says that the view is this server's. CutOff says that its own may be old.
	Primary bool `json:"primary,omitempty"`
	CutOff  bool `json:"cutOff,omitempty"`
	// Error is why the last attempt failed.
	Error string `json:"error,omitempty"`
}

// Relay is a relay, and which of this node's legs to it answer.
type Relay struct {
	Name string `json:"name"`
	// Server says that the relay is one, and so offers TLS.
	Server bool `json:"server"`
	UDP    bool `json:"udp"`
	TLS    bool `json:"tls"`
}

// Peer is the state of one pair.
type Peer struct {
	// ByFlannel says that the pair's traffic does not take the path yet.
	ByFlannel bool           `json:"byFlannel,omitempty"`
	Name      model.NodeName `json:"name"`
	Addresses []netip.Addr   `json:"addresses"`
	Path      model.PathKind `json:"path"`
	// Endpoint is where a direct path leads. For any other pair it is where the
	// peer was last reached or seen.
	Endpoint netip.AddrPort `json:"endpoint"`
	MTU      int            `json:"mtu"`
	// Link is the one by which a path that is not relayed leaves this host.
	Link string `json:"link,omitempty"`
	// Carrier, unless empty, stands in for the pair's Windows node, and the path is the one to it.
	Carrier model.NodeName `json:"carrier,omitempty"`
	// Relay and Transport describe a relayed path. Transport is "tls" if either
	// end uses TLS, and else "udp".
	Relay     string  `json:"relay,omitempty"`
	Transport string  `json:"transport,omitempty"`
	DelayMS   float64 `json:"delayMs,omitempty"`
	Reason    string  `json:"reason"`
}

// PingResult is a pair's state, after every way to the peer has been probed.
type PingResult struct {
	Peer
	Candidates []Attempt `json:"candidates"`
}

// Attempt is one way to a peer, and how it fared.
type Attempt struct {
	Path     model.PathKind `json:"path"`
	Endpoint netip.AddrPort `json:"endpoint,omitzero"`
	Source   netip.AddrPort `json:"source,omitzero"`
	Link     string         `json:"link,omitempty"`
	Origin   model.Origin   `json:"origin,omitempty"`
	Relay    string         `json:"relay,omitempty"`
	// Legs are this node's and the peer's, such as "udp-tls".
	Legs    string  `json:"legs,omitempty"`
	Works   bool    `json:"works"`
	Chosen  bool    `json:"chosen"`
	DelayMS float64 `json:"delayMs,omitempty"`
	Failure string  `json:"failure,omitempty"`
}

// Node is a member of the cluster.
type Node struct {
	Name      model.NodeName `json:"name"`
	ID        model.NodeID   `json:"id"`
	Connected bool           `json:"connected"`
	Addresses []netip.Addr   `json:"addresses"`
	Blocks    []netip.Prefix `json:"blocks"`
	Endpoint  netip.AddrPort `json:"endpoint,omitzero"`
	NAT       model.NATKind  `json:"nat,omitempty"`
	Relay     bool           `json:"relay,omitempty"`
	Version   string         `json:"version"`
	// Token is the ID of the token that admitted the node.
	Token  pki.TokenID  `json:"token"`
	Joined time.Time    `json:"joined"`
	Labels model.Labels `json:"labels,omitempty"`
}

// Deletion is the result of deleting a node.
type Deletion struct {
	Name  model.NodeName `json:"name"`
	Token pki.TokenID    `json:"token"`
	// TokenStillAdmits says that the machine could join again under a new key.
	TokenStillAdmits bool `json:"tokenStillAdmits"`
}

// Applied is what applying one object has done.
type Applied struct {
	Kind string `json:"kind"`
	Name string `json:"name"`
	// Result is "created", "configured" or "unchanged".
	Result string `json:"result"`
	// Warning says why it has no effect for now.
	Warning string `json:"warning,omitempty"`
}

// Retirement is the result of deleting a range.
type Retirement struct {
	Name string `json:"name"`
	// Gone is false while it waits for the blocks that Message and Held name.
	Gone    bool                 `json:"gone"`
	Message string               `json:"message,omitempty"`
	Held    []v1alpha1.HeldBlock `json:"held,omitempty"`
}

// ClosedBlock is one of a node's that takes no new pods.
type ClosedBlock struct {
	Block netip.Prefix `json:"block"`
	Pods  int          `json:"pods"`
	Why   string       `json:"why"`
}

// TokenRequest describes a token to create, or names one to rotate.
type TokenRequest struct {
	ID          pki.TokenID   `json:"id,omitempty"`
	Role        pki.Role      `json:"role"`
	Lifetime    time.Duration `json:"lifetime,omitempty"`
	Description string        `json:"description,omitempty"`
}

// Token is a join token.
type Token struct {
	ID pki.TokenID `json:"id"`
	// Token is the whole token. It is there only when it has just been made.
	Token       string    `json:"token,omitempty"`
	Role        pki.Role  `json:"role"`
	Default     bool      `json:"default"`
	Description string    `json:"description,omitempty"`
	Created     time.Time `json:"created"`
	Expires     time.Time `json:"expires,omitzero"`
	Expired     bool      `json:"expired"`
}
