// Package server is the role that admits nodes, streams each its view of the
// cluster, tells them their public addresses and relays for them.
package server

import (
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/twillnet/twill/internal/control"
	"github.com/twillnet/twill/internal/links"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/registry"
	"github.com/twillnet/twill/internal/relay"
	"github.com/twillnet/twill/internal/store/etcd"
	"github.com/twillnet/twill/internal/udp"
	"github.com/twillnet/twill/internal/wake"
	"github.com/twillnet/twill/internal/wire"
)

// Config is what the operator tells a server.
type Config struct {
	DataDir string
	Port    uint16
	// InCluster keeps the state in the Kubernetes API. The agent on its node, OwnNode,
	// is then another pod.
	InCluster bool
	// APIServers are backends for the nodes' balancers and, in a cluster, further ways to the API.
	APIServers    []model.HostPort
	BalancedPorts []model.BalancedPort
	// Kubeconfig names a cluster for a server on a host to follow. It need not exist yet.
	Kubeconfig string
	// CarriedPorts go over the mesh to InternalIPs, besides the kubelet's.
	CarriedPorts []uint16
	// FillPodCIDRs writes a node's first blocks to its Node's empty spec.podCIDRs.
	FillPodCIDRs bool
	// FromFlannel has the Nodes on which flannel runs stand by until they are switched.
	FromFlannel bool
	// DisablePolicy leaves NetworkPolicy to another program.
	DisablePolicy bool
	// These three describe the server's own agent, and are zero if it has none. So is the pin until it has joined.
	NodePort   uint16
	OwnNode    model.NodeName
	OwnNodePin pki.Pin
	// Name, unless empty, is for a server that has no agent to be named after.
	Name      model.NodeName
	Overrides links.Overrides

	// These are for a server on a host. StorePort is the one between servers.
	Join      Access
	StorePort uint16
	Snapshots Schedule

	Advertise []control.Host
	// PodRanges and ServiceRanges are empty for the stored ones, or else the defaults.
	PodRanges, ServiceRanges []netip.Prefix
	// Trust is not stored, so that leaving the flag out takes the trust away.
	Trust               model.Trust
	CertificateLifetime time.Duration
	Log                 *slog.Logger
}

// Server is one twill server.
type Server struct {
	config Config
	log    *slog.Logger
	// name tells it from the cluster's other servers.
	name model.NodeName
	tcp  net.Listener
	udp  *udp.Conn

	// A server is known by its certificate, so these keys last only for one run.
	key      ed25519.PrivateKey
	id       model.NodeID
	probeKey wire.PrivateKey
	// localToken admits the server's own agent, and never leaves the process.
	localToken pki.Token

	// etcd is nil in a cluster, and follower is nil where there is none to follow.
	etcd     *etcd.Store
	follower *follower
	// policies is nil unless it enforces them.
	policies *policies
	registry *registry.Registry
	keys     *wire.Keyring
	relay    *relay.Relay
	gate     *relay.Gate
	hub      *hub
	allotter *allotter
	// membersChanged wakes keepAPIHosts.
	membersChanged chan struct{}

	joins  bool
	opened chan struct{}
	// obstacle is why it takes no commands, before it has joined and after it is removed.
	obstacle, snapshotFailure                                      atomic.Pointer[error]
	directoryStale, announcementStale, tokenFilesStale, superseded chan struct{}

	selfMu        sync.Mutex
	self          self
	certificateMu sync.Mutex
	certificate   *tls.Certificate
	tokenFilesMu  sync.Mutex
}

// Prepare checks everything that can be checked without changing the host, and
// takes the server's ports. The caller must Close the result.
func Prepare(ctx context.Context, config Config) (*Server, error) {
	s := &Server{config: config, log: config.Log, key: pki.NewKey(), probeKey: wire.NewPrivateKey(), hub: newHub()}
	s.id = model.IDOf(s.key.Public().(ed25519.PublicKey))
	s.name, s.opened, s.superseded = config.OwnNode, make(chan struct{}), make(chan struct{}, 1)
	s.directoryStale, s.announcementStale, s.tokenFilesStale = make(chan struct{}, 1), make(chan struct{}, 1), make(chan struct{}, 1)
	s.allotter = newAllotter(s)
	s.membersChanged = make(chan struct{}, 1)
	if config.InCluster || config.Kubeconfig != "" {
		s.follower = newFollower(s)
		if s.hub.changed = s.follower.nudge; !config.DisablePolicy {
			s.policies = newPolicies()
		}
	}
	err := s.checkStore()
	if err != nil {
		return nil, err
	}
	if s.tcp, err = control.Listen(ctx, config.Port); err != nil {
		return nil, fmt.Errorf("cannot listen on TCP port %d (%w): stop the program that has it, or choose another with --port", config.Port, errors.Unwrap(err))
	}
	if s.udp, err = udp.Listen(config.Port, 0); err != nil {
		s.Close()
		return nil, fmt.Errorf("cannot listen on UDP port %d (%w): stop the program that has it, or choose another with --port", config.Port, errors.Unwrap(err))
	}
	s.keys = wire.NewKeyring(s.id, s.probeKey)
	s.relay, s.gate = relay.New(s.udp, s.keys, s.hub.setSeen), relay.NewGate(s.udp, s.keys)
	return s, nil
}

// LocalAccess returns how the server's own agent reaches it and joins.
func (s *Server) LocalAccess() (control.Address, pki.Token) {
	return control.Address{Host: "127.0.0.1", Port: s.config.Port}, s.localToken
}

// Run serves until ctx ends.
func (s *Server) Run(ctx context.Context) error {
	if s.joins {
		if err := s.Open(ctx); ctx.Err() != nil {
			return nil //nolint:nilerr // asked to stop while it waited
		} else if err != nil {
			return err
		}
	}
	layout := s.registry.Layout().View()
	s.log.Info("server is up", "name", s.name, "port", s.config.Port, "advertise", s.config.Advertise, "pods", layout.Pods, "services", layout.Services, "trust", s.config.Trust.Ranges,
		"token-file", s.tokenPath(pki.RoleNode))

	group, ctx := errgroup.WithContext(ctx)
	front := &control.Front{Certificate: s.currentCertificate, Control: newControlService(s), Relay: s.serveRelayStream, Shown: s.noteSuccessor}
	group.Go(func() error { return s.registry.Run(ctx) })
	group.Go(func() error { return front.Serve(ctx, s.tcp) })
	group.Go(func() error { return s.serveUDP(ctx) })
	group.Go(func() error { s.allotter.run(ctx); return nil })
	group.Go(func() error { s.keepAPIHosts(ctx); return nil })
	group.Go(func() error { s.checkAPIServers(ctx); return nil })
	if s.follower != nil {
		group.Go(func() error { s.follower.run(ctx); return nil })
	}
	if s.etcd != nil {
		group.Go(func() error { return s.superviseEtcd(ctx) })
		for _, keep := range []func(context.Context){s.passOnChanges, s.keepAnnounced, s.followQuorum, s.keepSnapshots} {
			group.Go(func() error { keep(ctx); return nil })
		}
	}
	return group.Wait()
}

// Close releases the ports and the store. It may be called again.
func (s *Server) Close() {
	_ = s.tcp.Close()
	if s.udp != nil {
		_ = s.udp.Close()
	}
	if s.etcd != nil {
		if err := s.etcd.Close(); err != nil {
			s.log.Warn("the store did not close cleanly", "error", err)
		}
	}
}

// NodeChanged is part of registry.Observer.
func (s *Server) NodeChanged(n registry.Node) {
	s.keys.Add(n.ID(), n.ProbeKey)
	s.relay.Admit(n.ID())
	s.hub.setNode(n.View(), n.Kube.Settings)
	s.allotter.touch(n.ID())
	wake.Nudge(s.membersChanged)
}

// NodeRemoved is part of registry.Observer.
func (s *Server) NodeRemoved(id model.NodeID) {
	s.keys.Remove(id)
	s.relay.Expel(id)
	s.hub.removeNode(id)
	wake.Nudge(s.membersChanged)
}

func (s *Server) currentCertificate() (*tls.Certificate, error) {
	s.certificateMu.Lock()
	defer s.certificateMu.Unlock()
	if now := time.Now(); s.certificate == nil || pki.NeedsRenewal(s.certificate.Leaf, now) {
		ca := s.registry.CA()
		subject := pki.Subject{Role: pki.RoleServer, Name: string(s.name), Key: s.key.Public().(ed25519.PublicKey)}
		// Long enough that a node whose clock runs ahead is not shut out by a short lifetime.
		leaf, err := ca.Issue(subject, now, max(s.config.CertificateLifetime, 24*time.Hour))
		if err != nil {
			return nil, err
		}
		s.certificate = &tls.Certificate{Certificate: [][]byte{leaf.Raw, ca.Certificate.Raw}, PrivateKey: s.key, Leaf: leaf}
	}
	return s.certificate, nil
}
