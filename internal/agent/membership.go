package agent

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twillnet/twill/internal/control"
	"github.com/twillnet/twill/internal/hostnet"
	"github.com/twillnet/twill/internal/links"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/statefile"
	"github.com/twillnet/twill/internal/version"
	"github.com/twillnet/twill/internal/wire"
	"github.com/twillnet/twill/internal/wire/pb"
)

const identityFormat = 1

// identity is what makes a machine a particular node. It is saved before the
// first request to join, so that a crash cannot leave the name bound to a lost key.
type identity struct {
	Name   model.NodeName  `json:"name"`
	Server control.Address `json:"server,omitzero"`
	Pin    pki.Pin         `json:"pin"`

	Seed      []byte `json:"seed"`
	TunnelKey []byte `json:"tunnelKey"`
	ProbeKey  []byte `json:"probeKey"`
	// Certificate is empty until the node has joined.
	Certificate []byte `json:"certificate,omitempty"`
}

func (id identity) cluster() pki.Pin {
	if len(id.Certificate) == 0 {
		return pki.Pin{}
	}
	return id.Pin
}

func identityPath(dir string) string { return filepath.Join(dir, "identity.json") }

// ClusterOf returns the pin of the cluster that a data directory's node has joined, or zero.
func ClusterOf(dataDir string) (pki.Pin, error) {
	id, err := statefile.Load[identity](identityPath(stateDir(dataDir)), identityFormat)
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return id.cluster(), err
}

// membership joins the cluster, and keeps the node's certificate fresh.
type membership struct {
	path    string
	log     *slog.Logger
	name    model.NodeName
	key     ed25519.PrivateKey
	profile *pb.Profile
	// isNew says that this run made the keys.
	isNew bool

	servers      *serverList
	savedServers savedServers
	token        pki.Token
	certificate  atomic.Pointer[tls.Certificate]
	// adopted says that servers may be used.
	joined, adopted atomic.Bool

	mu       sync.Mutex
	identity identity
}

func loadMembership(dir string, config Config, isWindows bool) (*membership, error) {
	m := &membership{path: identityPath(dir), log: config.Log}
	id, err := statefile.Load[identity](m.path, identityFormat)
	if m.isNew = errors.Is(err, fs.ErrNotExist); m.isNew {
		tunnelKey, probeKey := wire.NewPrivateKey(), wire.NewPrivateKey()
		id = identity{Seed: pki.NewKey().Seed(), TunnelKey: tunnelKey[:], ProbeKey: probeKey[:]}
	} else if err != nil {
		return nil, err
	}
	if len(id.Seed) != ed25519.SeedSize || len(id.TunnelKey) != len(wire.PrivateKey{}) || len(id.ProbeKey) != len(wire.PrivateKey{}) {
		return nil, fmt.Errorf("%s is damaged (a key is cut short): restore it from a backup", m.path)
	}
	if m.savedServers, err = loadServers(dir); err != nil {
		return nil, err
	}
	m.joined.Store(len(id.Certificate) > 0)
	m.identity, m.key = id, ed25519.NewKeyFromSeed(id.Seed)
	if m.name, err = m.chooseName(config.Name); err != nil {
		return nil, err
	}

	labels := model.Labels{"kubernetes.io/os": "linux", "kubernetes.io/arch": runtime.GOARCH}
	if isWindows {
		labels["kubernetes.io/os"] = "windows"
	}
	if hostname := (model.Labels{"kubernetes.io/hostname": string(m.name)}); hostname.Check() == nil {
		maps.Copy(labels, hostname) // a name can be too long for a label
	}
	maps.Copy(labels, config.Labels)
	m.profile = &pb.Profile{Version: version.String(), Labels: labels, Relay: config.Relay, Windows: isWindows}
	if err := labels.Check(); err != nil {
		return nil, err
	}

	if !m.joined.Load() {
		applicant, err := pki.SelfSigned(m.key)
		m.certificate.Store(&applicant)
		return m, err
	}
	leaf, err := x509.ParseCertificate(id.Certificate)
	if err != nil {
		return nil, fmt.Errorf("%s is damaged (%w): restore it from a backup", m.path, err)
	}
	m.setCertificate(leaf)
	return m, nil
}

func (m *membership) chooseName(given model.NodeName) (model.NodeName, error) {
	switch saved := m.identity.Name; {
	case m.joined.Load() && given != "" && given != saved:
		return "", fmt.Errorf("this machine has joined as %s, not %s: leave out --node-name, or run 'twill delete node %[1]s' on the server, remove %[3]s and join again", saved, given, filepath.Dir(m.path))
	case m.joined.Load() || given != "":
		return cmp.Or(given, saved), nil
	}
	hostname, _ := os.Hostname() // an empty name is refused below
	name, err := model.ParseNodeName(hostname)
	if err != nil {
		return "", fmt.Errorf("the host name %.80q cannot be a node name: give one with --node-name", hostname)
	}
	return name, nil
}

func (m *membership) id() model.NodeID           { return model.IDOf(m.key.Public().(ed25519.PublicKey)) }
func (m *membership) tunnelKey() wire.PrivateKey { return wire.PrivateKey(m.identity.TunnelKey) }
func (m *membership) probeKey() wire.PrivateKey  { return wire.PrivateKey(m.identity.ProbeKey) }

func (m *membership) setCertificate(leaf *x509.Certificate) {
	m.certificate.Store(&tls.Certificate{Certificate: [][]byte{leaf.Raw}, PrivateKey: m.key, Leaf: leaf})
	m.joined.Store(true)
}

// join returns once the node has a certificate, which for a member is at once. It
// waits for a server that is not up yet, but not for one that has said no, except in
// a pod, which would only be started again.
func (m *membership) join(ctx context.Context, access Access, report func(error)) error {
	err := m.adopt(access)
	if m.adopted.Store(err == nil); err != nil || m.joined.Load() {
		return err
	}
	for wait := newBackoff(); ; {
		_ = m.servers.reload() // the last one that could be read will do
		err := m.enrol(ctx)
		if errors.As(err, new(*control.Refusal)) && access.BootstrapDir == "" {
			if m.isNew {
				_ = errors.Join(os.Remove(m.path), os.Remove(filepath.Dir(m.path)))
			}
			return err
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if report(err); err == nil {
			m.log.Info("joined the cluster", "node", m.name)
			return nil
		}
		wait.sleep(ctx, nil)
	}
}

// An AccessError says that the Access is of no use, however often it is tried.
type AccessError struct{ error }

// adopt weighs the flags against what is saved.
func (m *membership) adopt(access Access) error {
	id, token := &m.identity, access.Token
	server := cmp.Or(access.Server, id.Server)
	m.servers = newServerList(filepath.Dir(m.path), server, cmp.Or(token.Pin, id.Pin), m.certificate.Load)
	switch {
	case access.BootstrapDir != "":
		m.servers.given, m.servers.bootstrapDir = access.Server, access.BootstrapDir
		if err := m.servers.reload(); err != nil {
			return err
		}
	case server.IsZero():
		return AccessError{errors.New("no server is given: add --server https://HOST:7350")}
	case !m.joined.Load() && token.IsZero():
		return AccessError{errors.New("this machine has not joined yet, and no token is given: add --token, with the text of the file \"token\" in the server's data directory")}
	case m.joined.Load() && !token.IsZero() && token.Pin != id.Pin:
		return AccessError{fmt.Errorf("this machine is a member of another cluster than the token's: leave out the token, run 'twill trust-ca' with it if the cluster's CA has been replaced, or remove %s to join the new one", filepath.Dir(m.path))}
	}
	m.token = token
	if m.joined.Load() {
		m.servers.resume(m.savedServers)
		return nil // a new address is saved once it has worked
	}
	id.Name, id.Server, id.Pin = m.name, server, m.servers.pin
	if err := os.MkdirAll(filepath.Dir(m.path), 0o700); err != nil {
		return err
	}
	return errors.Join(statefile.Save(m.path, identityFormat, *id), statefile.SyncDir(filepath.Dir(filepath.Dir(m.path))))
}

// rememberServer saves the address at which a server has just answered, and its CA.
func (m *membership) rememberServer(d *control.Dialer) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if d.Address != m.servers.given || m.identity.Server == d.Address && m.identity.Pin == d.Pin {
		return nil
	}
	m.identity.Server, m.identity.Pin = d.Address, d.Pin
	return statefile.Save(m.path, identityFormat, m.identity)
}

// enrol gets a certificate from any server.
func (m *membership) enrol(ctx context.Context) error {
	dialer, err := m.servers.find(ctx, anyServer)
	if err == nil {
		if err = m.enrolAt(ctx, dialer); err != nil {
			m.servers.passOver(anyServer) // another may have the store that this one has lost
		}
	}
	return err
}

// enrolAt gets a certificate: a member by its key, and any other machine by its token or its pod's.
func (m *membership) enrolAt(ctx context.Context, dialer *control.Dialer) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	tunnelKey, probeKey := m.tunnelKey().Public(), m.probeKey().Public()
	request := &pb.JoinRequest{
		TokenId: string(m.token.ID), TokenSecret: m.token.Secret,
		Name: string(m.name), TunnelKey: tunnelKey[:], ProbeKey: probeKey[:], Profile: m.profile,
	}
	hostLinks, err := hostnet.Links()
	if err != nil {
		return err
	}
	networks := links.Networks(hostLinks)
	const maxNetworks = 512 // keeps the request within the server's size limit
	for _, n := range networks[:min(len(networks), maxNetworks)] {
		request.Networks = append(request.Networks, &pb.Network{Link: n.Link, Prefix: wire.EncodeAddr(n.Prefix)})
	}
	if request.AccountToken, err = m.servers.accountToken(); err != nil {
		return err
	}
	leaf, err := dialer.Join(ctx, request)
	if err != nil {
		return err
	}
	// The names differ only if an earlier attempt, under another name, got through unseen.
	m.identity.Name, m.identity.Certificate, m.identity.Pin = model.NodeName(leaf.Subject.CommonName), leaf.Raw, dialer.Pin
	m.setCertificate(leaf)
	return statefile.Save(m.path, identityFormat, m.identity)
}

// keepRenewed renews the certificate at half of its life. A failure needs no
// report, since the session with the same server makes one.
func (m *membership) keepRenewed(ctx context.Context) error {
	for {
		// Look often rather than sleep until then: clocks get set, and laptops sleep.
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(min(max(pki.Lifetime(m.certificate.Load().Leaf)/10, time.Second), 10*time.Minute)):
		}
		if pki.NeedsRenewal(m.certificate.Load().Leaf, time.Now()) && m.enrol(ctx) == nil {
			m.log.Info("renewed the node's certificate", "expires", m.certificate.Load().Leaf.NotAfter)
		}
	}
}
