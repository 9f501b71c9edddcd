//go:build linux

package lab

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// ServerPort is the port that servers listen on by default.
const ServerPort = 7350

// Status is the output of "twill status -o json". It shares no type with the product, so that a
// change which would break users' scripts breaks tests.
type Status struct {
	Ready     bool           `json:"ready"`
	Node      string         `json:"node"`
	Addresses []netip.Addr   `json:"addresses"`
	Blocks    []netip.Prefix `json:"blocks"`
	Peers     []PeerStatus   `json:"peers"`

	Engine             string         `json:"engine"`
	MTU                int            `json:"mtu"`
	Repairs            map[string]int `json:"repairs"`
	Pods               int            `json:"pods"`
	NAT                string         `json:"nat"`
	CertificateExpires time.Time      `json:"certificateExpires"`
	Problems           []string       `json:"problems"`
	Balancer           []BalancedPort `json:"balancer"`
	Policy             *struct {
		Pods []struct {
			Pod     string                `json:"pod"`
			Unknown bool                  `json:"unknown"`
			Ingress struct{ Dropped int } `json:"ingress"`
			Egress  struct{ Dropped int } `json:"egress"`
		} `json:"isolatedPods"`
	} `json:"policy"`
	Migration struct {
		Stage       string `json:"stage"`
		FlannelPods int    `json:"flannelPods"`
	} `json:"migration"`
	Lacks   []string `json:"lacks"`
	Overlay struct {
		Network   string     `json:"network"`
		Address   netip.Addr `json:"address"`
		SourceVIP netip.Addr `json:"sourceVIP"`
		Carrier   string     `json:"carrier"`
	} `json:"overlay"`
	Candidates []struct {
		Addr   netip.AddrPort `json:"addr"`
		Origin string         `json:"origin"`
	} `json:"candidates"`
	Servers []struct {
		Name      string `json:"name"`
		Address   string `json:"address"`
		Connected bool   `json:"connected"`
		Primary   bool   `json:"primary"`
	} `json:"servers"`
	Relays []struct {
		Name string `json:"name"`
		UDP  bool   `json:"udp"`
		TLS  bool   `json:"tls"`
	} `json:"relays"`
}

// PeerStatus is one node's view of its path to another.
type PeerStatus struct {
	Name      string         `json:"name"`
	Addresses []netip.Addr   `json:"addresses"`
	Path      string         `json:"path"`
	Endpoint  netip.AddrPort `json:"endpoint"`
	MTU       int            `json:"mtu"`

	Link      string  `json:"link"`
	Carrier   string  `json:"carrier"`
	Relay     string  `json:"relay"`
	Transport string  `json:"transport"`
	DelayMS   float64 `json:"delayMs"`
	Reason    string  `json:"reason"`
}

// Peer returns the named peer, and whether it is listed.
func (s Status) Peer(name string) (PeerStatus, bool) {
	for _, peer := range s.Peers {
		if peer.Name == name {
			return peer, true
		}
	}
	return PeerStatus{}, false
}

// StartServer is LaunchServer, and waits until the server is ready.
func (h *Host) StartServer(flags ...string) *Process {
	h.lab.t.Helper()
	h.LaunchServer(flags...)
	return h.WaitReady()
}

// LaunchServer starts "twill server". Unless the flags have --advertise, it is given the host's
// public addresses.
func (h *Host) LaunchServer(flags ...string) *Process {
	h.lab.t.Helper()
	args := []string{"server"}
	if !slices.ContainsFunc(flags, func(flag string) bool { return strings.HasPrefix(flag, "--advertise") }) {
		for _, addr := range h.PublicAddrs() {
			args = append(args, "--advertise", addr.String())
		}
	}
	return h.Launch(append(args, flags...)...)
}

// StartFurtherServer is LaunchFurtherServer, and waits until the server is ready and votes.
func (h *Host) StartFurtherServer(server *Host, flags ...string) *Process {
	h.lab.t.Helper()
	h.LaunchFurtherServer(server, flags...)
	daemon := h.WaitReady()
	h.WaitServer(h.Name, "voter", "leader")
	return daemon
}

// LaunchFurtherServer is LaunchServer with another server's address and its token for servers.
func (h *Host) LaunchFurtherServer(server *Host, flags ...string) *Process {
	h.lab.t.Helper()
	return h.LaunchServer(append([]string{"--server", server.URLFor(h), "--token", server.ServerToken()}, flags...)...)
}

// ServerInfo is a line of "twill get servers -o json".
type ServerInfo struct {
	Name      string   `json:"name"`
	Role      string   `json:"role"`
	Reachable bool     `json:"reachable"`
	Hosts     []string `json:"hosts"`
	Problem   string   `json:"problem"`
}

// Servers asks this host's server for the cluster's.
func (h *Host) Servers() (servers []ServerInfo, err error) {
	h.lab.t.Helper()
	result := h.Twill("get", "servers", "-o", "json")
	if result.Err != nil {
		return nil, result.Err
	}
	err = json.Unmarshal([]byte(result.Stdout), &servers)
	return servers, err
}

// WaitServer waits up to [Patience] for this host's server to list one in any of the roles.
func (h *Host) WaitServer(name string, roles ...string) (found ServerInfo) {
	h.lab.t.Helper()
	Eventually(h.lab.t, Patience, func() error {
		servers, err := h.Servers()
		i := slices.IndexFunc(servers, func(s ServerInfo) bool { return s.Name == name && slices.Contains(roles, s.Role) })
		if i < 0 {
			return errors.Join(err, fmt.Errorf("%s has no %v called %s: it has %+v", h.Name, roles, name, servers))
		}
		found = servers[i]
		return nil
	})
	return found
}

// StartAgent is LaunchAgent, and waits until the agent is ready.
func (h *Host) StartAgent(server *Host, flags ...string) *Process {
	h.lab.t.Helper()
	h.LaunchAgent(server, flags...)
	return h.WaitReady()
}

// LaunchAgent starts "twill agent" with the server's address and token.
func (h *Host) LaunchAgent(server *Host, flags ...string) *Process {
	h.lab.t.Helper()
	return h.Launch(append([]string{"agent", "--server", server.URLFor(h), "--token", server.Token()}, flags...)...)
}

// Launch starts twill as the host's daemon, and does not wait. The arguments are "server" or
// "agent" and then flags. The host's folders and name come before those, which thus override them.
func (h *Host) Launch(args ...string) *Process {
	h.lab.t.Helper()
	own := []string{
		"--data-dir", h.DataDir, "--cni-conf-dir", h.CNIConfDir, "--cni-bin-dir", h.CNIBinDir, "--node-name", h.Name,
	}
	h.daemon = h.StartCmd("twill-"+args[0], h.withNames(h.twillCommand(slices.Concat(args[:1], own, args[1:]))))
	h.daemonArgs = args
	return h.daemon
}

// Daemon returns the twill process that was launched last.
func (h *Host) Daemon() *Process {
	h.lab.t.Helper()
	if h.daemon == nil {
		h.lab.t.Fatalf("%s: twill has not been started", h.Name)
	}
	return h.daemon
}

// Restart is Relaunch, and waits until the daemon is ready.
func (h *Host) Restart(args ...string) *Process {
	h.lab.t.Helper()
	h.Relaunch(args...)
	return h.WaitReady()
}

// Relaunch stops the daemon if it still runs, and launches it with these arguments or, given
// none, with those it had.
func (h *Host) Relaunch(args ...string) *Process {
	h.lab.t.Helper()
	h.Daemon().Stop()
	if len(args) == 0 {
		args = h.daemonArgs
	}
	return h.Launch(args...)
}

// WaitReady waits up to [Patience] for the daemon to call itself ready, and returns it.
func (h *Host) WaitReady() *Process {
	h.lab.t.Helper()
	daemon := h.Daemon()
	h.must("waiting for twill", poll(Patience, func() error {
		if daemon.Exited() {
			h.lab.t.Fatalf("%s: twill ended with status %d before it was ready", h.Name, daemon.Wait())
		}
		status, err := h.TryStatus()
		if err == nil && !status.Ready {
			return fmt.Errorf("not ready after %v: %+v", Patience, status)
		}
		return err
	}))
	return daemon
}

// URLFor returns the address at which a client reaches this host's server: over IPv4 if both have
// it, else over IPv6.
func (h *Host) URLFor(client *Host) string {
	h.lab.t.Helper()
	for _, addr := range h.PublicAddrs() {
		if client.Site.has(familyOf(addr)) {
			return "https://" + netip.AddrPortFrom(addr, ServerPort).String()
		}
	}
	h.lab.t.Fatalf("%s and %s share no address family", h.Name, client.Name)
	return ""
}

// Token returns the join token that this host's server wrote.
func (h *Host) Token() string {
	h.lab.t.Helper()
	return h.readToken("token")
}

// ServerToken returns the one for further servers.
func (h *Host) ServerToken() string {
	h.lab.t.Helper()
	return h.readToken("server-token")
}

func (h *Host) readToken(file string) string {
	h.lab.t.Helper()
	token, err := os.ReadFile(filepath.Join(h.DataDir, file))
	h.must("reading the join token", err)
	return strings.TrimSpace(string(token))
}

// Twill runs a twill command to its end, with the host's --data-dir.
func (h *Host) Twill(args ...string) Result {
	h.lab.t.Helper()
	return h.Output(h.twillCommand(slices.Concat(args, []string{"--data-dir", h.DataDir})))
}

// MustTwill is Twill for a command that must succeed. It returns the standard output.
func (h *Host) MustTwill(args ...string) string {
	h.lab.t.Helper()
	result := h.Twill(args...)
	h.must("running twill", result.Err)
	return result.Stdout
}

func (h *Host) twillCommand(args []string) *exec.Cmd {
	h.lab.t.Helper()
	cmd := exec.Command(h.lab.Binary("twill"), args...)
	if h.Programs != "" {
		cmd = exec.Command(filepath.Join(h.Programs, "twill"), args...)
	}
	// These are variables so that a test's own flags win.
	own := []string{"TWILL_ENGINE=" + Engine(), "TWILL_WG_SOCKET_DIR=" + h.WGSocketDir()}
	cmd.Env = slices.Concat(Environ(), own, h.Env)
	return cmd
}

// TryStatus asks the daemon for its status.
func (h *Host) TryStatus() (Status, error) {
	h.lab.t.Helper()
	var status Status
	if os.Getenv("LAB_EMULATED") != "" {
		err := h.askSocket("agent/status", &status)
		return status, err
	}
	result := h.Twill("status", "-o", "json")
	if result.Err != nil {
		return status, result.Err
	}
	if err := json.Unmarshal([]byte(result.Stdout), &status); err != nil {
		return status, fmt.Errorf("twill status printed %q: %w", result.Stdout, err)
	}
	return status, nil
}

// Status is TryStatus for a daemon that must answer.
func (h *Host) Status() Status {
	h.lab.t.Helper()
	status, err := h.TryStatus()
	h.must("asking for status", err)
	return status
}

// Mesh returns the host as a target at its mesh addresses.
func (h *Host) Mesh() Endpoint {
	h.lab.t.Helper()
	return h.At(h.Status().Addresses...)
}

// WaitPath waits up to [Patience] for the host to report a kind of path, such as "direct", to a
// peer. twill proves only paths that are in use, so keep traffic flowing, as with [Ping].
func (h *Host) WaitPath(peer *Host, path string) PeerStatus {
	h.lab.t.Helper()
	var found PeerStatus
	Eventually(h.lab.t, Patience, func() error {
		status, err := h.TryStatus()
		if found, _ = status.Peer(peer.Name); err == nil && found.Path != path {
			return fmt.Errorf("%s has no %s path to %s: its peers are %+v", h.Name, path, peer.Name, status.Peers)
		}
		return err
	})
	return found
}
