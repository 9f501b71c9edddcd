package admin

import (
	"time"

	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/pki"
)

// ServerRole is a server's part in the store.
type ServerRole string

// The roles. A leader is a voter too.
const (
	Leader  ServerRole = "leader"
	Voter   ServerRole = "voter"
	Learner ServerRole = "learner"
)

// ServerInfo is one of the cluster's servers, as the one that is asked sees it.
type ServerInfo struct {
	Name model.NodeName `json:"name"`
	Self bool           `json:"self"`
	// Role and Reachable are left out in a cluster, where servers do not talk to each other.
	Role      ServerRole `json:"role,omitempty"`
	Reachable *bool      `json:"reachable,omitempty"`
	// Hosts and Port are where agents look for it.
	Hosts   []string `json:"hosts"`
	Port    uint16   `json:"port,omitempty"`
	Version string   `json:"version,omitempty"`
	Problem string   `json:"problem,omitempty"`
}

// ServerRemoval is the result of deleting a server.
type ServerRemoval struct {
	Name      model.NodeName `json:"name"`
	NodeStays bool           `json:"nodeStays"`
	// Voters is how many are left.
	Voters int `json:"voters"`
}

// Snapshot is one that has just been taken.
type Snapshot struct {
	Path  string    `json:"path"`
	Taken time.Time `json:"taken"`
	// Stale says that there was no quorum, so another server may have later changes.
	Stale bool `json:"stale"`
	// Content is only ever between the server and the command.
	Content []byte `json:"content,omitempty"`
}

// Restoration is the result of restoring a snapshot.
type Restoration struct {
	Taken  time.Time      `json:"taken"`
	Server model.NodeName `json:"server"`
	Nodes  int            `json:"nodes"`
	Stale  bool           `json:"stale"`
	// SetAside is where the store that was there has gone.
	SetAside string `json:"setAside,omitempty"`
	// Pin is that of the cluster's CA from now on.
	Pin pki.Pin `json:"pin"`
}
