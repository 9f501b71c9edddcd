package diagnose

import (
	"net/netip"
	"time"

	"github.com/twillnet/twill/internal/model"
)

// Exam is what one node has observed. It holds no verdicts, and no secrets.
type Exam struct {
	Node    model.NodeName `json:"node"`
	Agent   AgentState     `json:"agent"`
	Windows bool           `json:"windows,omitempty"`
	// Busy says that the agent was short of CPU, so that what was silent may only have been slow.
	Busy bool `json:"busy,omitempty"`
	// Port is the node's UDP port.
	Port     uint16    `json:"port"`
	Problems []Problem `json:"problems,omitempty"`
	Gaps     []Gap     `json:"gaps,omitempty"`

	// Presumed says that the node has not joined, and that the ranges are those of a flag or the default.
	Presumed      bool           `json:"presumed,omitempty"`
	PodRanges     []netip.Prefix `json:"podRanges,omitempty"`
	ServiceRanges []netip.Prefix `json:"serviceRanges,omitempty"`
	Host          Host           `json:"host"`

	NAT        model.NATKind     `json:"nat,omitempty"`
	Candidates []model.Candidate `json:"candidates,omitempty"`
	// Twins are the peers that offer one of Candidates as their own.
	Twins   []Twin        `json:"twins,omitempty"`
	Servers []ServerTrial `json:"servers,omitempty"`
	Peers   []PeerTrial   `json:"peers,omitempty"`
	// Pod is nil where no test pod was tried.
	Pod        *PodTrial   `json:"pod,omitempty"`
	APIServers []APIServer `json:"apiServers,omitempty"`
}

// AgentState says how far a node's agent has come.
type AgentState string

// The states of an agent. One that is Absent neither runs nor has ever joined.
const (
	AgentRunning AgentState = "running"
	AgentJoining AgentState = "joining"
	AgentHung    AgentState = "hung"
	AgentStopped AgentState = "stopped"
	AgentAbsent  AgentState = "absent"
)

// Problem is a fault that twill has named by itself.
type Problem struct {
	Code Code   `json:"code"`
	Text string `json:"text"`
}

// Gap is a check that one node could not make.
type Gap struct {
	Check string `json:"check"`
	Why   string `json:"why"`
}

// Host is what can be seen with no agent.
type Host struct {
	// Addresses are those of the links that lead to other hosts, each with the length of its network.
	Addresses []model.Network `json:"addresses,omitempty"`
	// Networks are those of all links.
	Networks []model.Network `json:"networks,omitempty"`
	// Rivals are other machines that answer for one of Addresses.
	Rivals         []Rival  `json:"rivals,omitempty"`
	ForwardFilters []Filter `json:"forwardFilters,omitempty"`
	InputFilters   []Filter `json:"inputFilters,omitempty"`
	OutputFilters  []Filter `json:"outputFilters,omitempty"`
	// Flows are tracked by the kernel, which drops new ones at MaxFlows.
	Flows    int `json:"flows,omitempty"`
	MaxFlows int `json:"maxFlows,omitempty"`
	// CNIInFront is another network's config that sorts first. CNIMissing are twill's files that have gone.
	CNIInFront string   `json:"cniInFront,omitempty"`
	CNIMissing []string `json:"cniMissing,omitempty"`
	// KubeProxy is nil where it does not tell.
	KubeProxy *KubeProxy `json:"kubeProxy,omitempty"`
}

// Filter is a chain of another program's that may drop packets.
type Filter struct {
	// Program is set for a chain outside nftables, and the next two for one inside.
	Program string `json:"program,omitempty"`
	Family  string `json:"family,omitempty"`
	Table   string `json:"table,omitempty"`
	// Base is the one on the hook, which leads to Chain or is it.
	Base  string `json:"base"`
	Chain string `json:"chain"`
}

// Rival is another machine on a link that has this one's address.
type Rival struct {
	Addr netip.Addr `json:"addr"`
	Link string     `json:"link"`
	MAC  string     `json:"mac"`
}

// Twin is a peer that offers the same public address and port.
type Twin struct {
	Peer model.NodeName `json:"peer"`
	Addr netip.AddrPort `json:"addr"`
}

// KubeProxy is how it tells pods from outsiders, whom it masquerades.
type KubeProxy struct {
	// ClusterCIDRs is empty unless it goes by them.
	ClusterCIDRs []netip.Prefix `json:"clusterCIDRs,omitempty"`
	// MasqueradeAll says that the operator wants it to masquerade pods too.
	MasqueradeAll bool `json:"masqueradeAll,omitempty"`
}

// Reach is how far a new connection to a server has come.
type Reach string

// From the least to the most.
const (
	ReachUnresolved Reach = "unresolved"
	ReachUnroutable Reach = "unroutable"
	// ReachProxy is of an HTTP proxy or a reverse proxy that does not pass it on.
	ReachProxy  Reach = "proxy"
	ReachClosed Reach = "closed"
	// ReachForeign is of something else than this cluster's server.
	ReachForeign Reach = "foreign"
	ReachOpen    Reach = "open"
)

// ServerTrial is how a server has answered, at the best of its addresses.
type ServerTrial struct {
	// Name is empty before the node has joined.
	Name    model.NodeName `json:"name,omitempty"`
	Address string         `json:"address"`
	Port    uint16         `json:"port"`
	Reach   Reach          `json:"reach"`
	Failure string         `json:"failure,omitempty"`
	// Ahead is how far this node's clock is ahead of the server's, if that has told.
	Ahead *time.Duration `json:"ahead,omitempty"`
	// UDP is nil for a server on this host, or out of reach.
	UDP *UDPTrial `json:"udp,omitempty"`
}

// UDPTrial says which datagrams a server has answered.
type UDPTrial struct {
	Port uint16 `json:"port"`
	// FromAnyPort and AtSecondPort are STUN's answers to a new socket.
	FromAnyPort  bool `json:"fromAnyPort"`
	AtSecondPort bool `json:"atSecondPort"`
	// FromNodePort is the relay's to the agent, or else the same as FromAnyPort.
	FromNodePort bool `json:"fromNodePort"`
}

// Trial is one test with real packets.
type Trial struct {
	To string `json:"to"`
	// Failure is empty if it was answered.
	Failure string `json:"failure,omitempty"`
	// Forbidden says that the sender's own firewall has refused it.
	Forbidden bool `json:"forbidden,omitempty"`
}

// PeerTrial is how the way to one peer has fared.
type PeerTrial struct {
	PathTrial
	// These have one trial for each family. Large is from the pod, at the path's MTU.
	FromHost []Trial `json:"fromHost,omitempty"`
	FromPod  []Trial `json:"fromPod,omitempty"`
	Large    []Trial `json:"large,omitempty"`
	// ToPod is a new UDP flow, which the peer was asked to send to the test pod.
	ToPod *Trial `json:"toPod,omitempty"`
}

// PathTrial is what probes have shown of it.
type PathTrial struct {
	Path
	// Carried says that one end runs Windows, so that the path may be the one to its carrier.
	Carried bool          `json:"carried,omitempty"`
	NAT     model.NATKind `json:"nat,omitempty"`
	// Port is the peer's own, and PeerOnTLS says that it reaches the relay by that alone.
	Port      uint16 `json:"port,omitempty"`
	PeerOnTLS bool   `json:"peerOnTLS,omitempty"`
	// Silent says of each direct way why it does not work. Unroutable says that none could be tried.
	Silent     []string `json:"silent,omitempty"`
	Unroutable bool     `json:"unroutable,omitempty"`
	// Guessing says that a way through a hard NAT may yet be found.
	Guessing bool `json:"guessing,omitempty"`
	// SilentVXLAN, unless zero, is where on a trusted network its probes got no answer.
	SilentVXLAN netip.AddrPort `json:"silentVXLAN,omitzero"`
	// Narrow is nil unless the path carries less than the links at its ends.
	Narrow *Narrowing `json:"narrow,omitempty"`
}

// Narrowing is in the sizes of the outer IP packets.
type Narrowing struct {
	Links   int `json:"links"`
	Carries int `json:"carries"`
	// Announced says that a router has told the kernel, by ICMP.
	Announced bool `json:"announced"`
}

// PodTrial is what a test pod has met with. A trial that was not made is nil.
type PodTrial struct {
	// Failure says why it could not start, and Full that this was for want of an address.
	Failure   string       `json:"failure,omitempty"`
	Full      bool         `json:"full,omitempty"`
	Addresses []netip.Addr `json:"addresses,omitempty"`

	// OwnNode is by ping, and OwnPort by TCP.
	OwnNode []Trial `json:"ownNode,omitempty"`
	OwnPort *Trial  `json:"ownPort,omitempty"`
	// Neighbour is a second pod on the node, where there is no peer to show that it forwards.
	Neighbour []Trial `json:"neighbour,omitempty"`
	Service   *Trial  `json:"service,omitempty"`
	DNS       *Trial  `json:"dns,omitempty"`
	// SeenAs, unless zero, is the source that the kernel gave the question to a DNS pod, in place of the pod's own.
	SeenAs netip.Addr `json:"seenAs,omitzero"`
}

// APIServer is a backend of the node's balancer that is not ready.
type APIServer struct {
	Address string `json:"address"`
	State   string `json:"state"`
	Why     string `json:"why"`
}

// Cluster is what a server knows. It is zero where none has been asked.
type Cluster struct {
	Server   model.NodeName
	Problems []Problem
	// FullRanges are all that new nodes could take a block from, if none has one left.
	FullRanges []string
	Members    []Member
	Strangers  []Stranger
}

// Stranger is a Node of Kubernetes that is no member.
type Stranger struct {
	Name model.NodeName
	// Why is empty while it may yet join, and where another network serves it.
	Why string
}

// Member is a node, as the server knows it.
type Member struct {
	Node
	// Asked says that it was to test itself, and Silence why it has not.
	Asked   bool
	Silence string
	// Connected says that it has a session. Away is for how long it has had none.
	Connected bool
	Away      time.Duration
	// Takeovers counts how often, in the last minute, a session with its key has ousted another.
	Takeovers   int
	InternalIPs []netip.Addr
}
