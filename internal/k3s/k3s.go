// Package k3s reads how k3s or RKE2 was started, as they note it on their Nodes.
package k3s

import (
	"encoding/json"
	"net/netip"
	"regexp"
	"strings"

	"github.com/twillnet/twill/internal/model"
)

// The ranges of a server that is given none.
var (
	DefaultPods     = netip.MustParsePrefix("10.42.0.0/16")
	DefaultServices = netip.MustParsePrefix("10.43.0.0/16")
)

// Start may hold secrets, so only the addresses parsed from it are ever shown.
type Start struct {
	// Program is "k3s", "rke2" or empty.
	Program string
	// Args has config.yaml's flags first, and then the command line's, which override them.
	Args model.CommandLine
	env  map[string]string
}

// StartOf reads a Node's annotations.
func StartOf(annotations map[string]string) Start {
	for _, program := range []string{"k3s", "rke2"} {
		s := Start{Program: program}
		if json.Unmarshal([]byte(annotations[program+".io/node-args"]), &s.Args) == nil {
			_ = json.Unmarshal([]byte(annotations[program+".io/node-env"]), &s.env) // it may have none
			return s
		}
	}
	return Start{}
}

// IsServer is false for an agent.
func (s Start) IsServer() bool { return len(s.Args) > 0 && s.Args[0] == "server" }

// TurnsFlannelOff holds for the whole cluster.
func (s Start) TurnsFlannelOff() bool { return s.Args.Last("--flannel-backend") == "none" }

// urlHost matches the host of a URL, without the brackets of an IPv6 address.
var urlHost = regexp.MustCompile(`^https://(?:[^/]*@)?(?:\[([^]]+)]|([^:/]+))`)

// JoinedAt returns the server's address, unless it was given by name.
func (s Start) JoinedAt() netip.Addr {
	for _, text := range []string{s.Args.Last("--server"), s.env[strings.ToUpper(s.Program)+"_URL"]} {
		if host := urlHost.FindStringSubmatch(text); host != nil {
			addr, _ := netip.ParseAddr(host[1] + host[2])
			return addr
		}
	}
	return netip.Addr{}
}
