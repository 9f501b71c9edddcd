package model

// KubeletPort is carried over the mesh wherever the servers follow a cluster.
const KubeletPort = 10250

// MaxServers and MaxHosts bound the addresses that an agent tries.
const (
	MaxServers = 9
	MaxHosts   = 16
)

// Server says where a server may be. Its hosts are addresses or DNS names, and only
// candidates: some may be private, or lead to another server.
type Server struct {
	Name  NodeName `json:"name"`
	Hosts []string `json:"hosts"`
	Port  uint16   `json:"port"`
}

// Settings override one node's flags, by name.
type Settings map[string]string

// Briefing is what a server tells one agent besides the view.
type Briefing struct {
	Servers  []Server
	Settings Settings
	// CutOff says that the server has lost its store, so its view may be old.
	CutOff bool
	// Unready are the API servers that fail this server's own checks. That is only a reason to check them now.
	Unready []HostPort
}

// Report is how an agent fares. Its size does not depend on the cluster's.
type Report struct {
	Ready  bool
	Engine string
	// These count the pairs that have traffic. Direct includes the unencrypted ones.
	Direct, Relayed, Down int
	Problems              []string
	Migration             Migration
}
