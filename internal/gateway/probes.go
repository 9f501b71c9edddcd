package gateway

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	api "github.com/twillnet/twill/internal/api/v1alpha1"
	"github.com/twillnet/twill/internal/expose"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/tenantca"
)

const (
	probeTimeout = 3 * time.Second
	// probeEvery is for what has not changed. A failure or a change is looked at sooner.
	probeEvery    = 2 * time.Minute
	maxProbedPods = 8
)

// A probe is one TLS handshake, for the Exposure of a UID.
type probe struct{ uid, address, serverName string }

type dialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

// later spreads repeats out.
func later() time.Duration { return probeEvery/2 + rand.N(probeEvery/2) }

// probe fills in what the API server's pods serve, and how each candidate answers.
func (l *leader) probe(e expose.Exposure, s snapshot, facts *expose.Facts) {
	backends, problem := s.backends(e.Namespace, e.Spec.Service)
	facts.Backend = cmp.Or(problem, l.probePods(e, backends[:min(len(backends), maxProbedPods)], facts))
	for _, p := range e.Spec.Ports {
		_, problem := s.backends(e.Namespace, p.Service)
		facts.Backend = cmp.Or(facts.Backend, problem)
	}
	if len(facts.Served) == 0 {
		return // no front could answer, so its silence would say nothing of it
	}
	var issuers []string
	for _, leaf := range facts.Served {
		issuers = append(issuers, leaf.Issuer)
	}
	version := fmt.Sprint(e.Generation, slices.Compact(slices.Sorted(slices.Values(issuers))))
	facts.Answers = map[api.Candidate]expose.Answer{}
	for i, candidates := range facts.Candidates {
		listed := facts.Fronts[i].Addresses
		for _, c := range candidates {
			p := probe{e.UID, expose.HostPort(c.Address, c.Port), cmp.Or(c.ServerName, c.Address)}
			answer, known := l.frontProbes.ask(p, version, func(ctx context.Context) (expose.Answer, time.Duration) {
				var public bool
				answer := shake(ctx, p, l.dialFront(c, listed, &public))
				answer.Public = public
				if answer.Failure != "" || !slices.Contains(issuers, answer.Leaf.Issuer) {
					return answer, 0
				}
				return answer, later()
			})
			if known {
				facts.Answers[c] = answer
			}
		}
	}
}

// probePods returns a problem if none answers.
func (l *leader) probePods(e expose.Exposure, backends []netip.AddrPort, facts *expose.Facts) (problem expose.Problem) {
	stored := facts.Stored.Serial
	// An API server may have another certificate for its hostname.
	serverNames := slices.Compact([]string{"", expose.Canonical(e.Spec.Hostname)})
	for _, backend := range backends {
		for _, name := range serverNames {
			p := probe{e.UID, backend.String(), name}
			answer, known := l.podProbes.ask(p, stored, func(ctx context.Context) (expose.Answer, time.Duration) {
				answer := shake(ctx, p, new(net.Dialer).DialContext)
				if answer.Failure != "" || answer.Leaf.Ours && stored != "" && answer.Leaf.Serial != stored {
					return answer, 0
				}
				return answer, later()
			})
			switch {
			case !known:
				facts.Asking = true
			case answer.Failure == "":
				facts.Served = append(facts.Served, answer.Leaf)
			default:
				problem = expose.Problemf("NoAnswer", "the pod at %v does not answer the gateway (%s): check spec.service, and that no NetworkPolicy keeps the gateway out", backend, answer.Failure)
			}
		}
	}
	if facts.Asking || len(facts.Served) > 0 {
		return expose.Problem{}
	}
	return problem
}

// dialFront lets a name or an address that the tenant gave lead only to the front or to the
// internet. Otherwise the status would tell a tenant what listens inside the cluster's network.
func (l *leader) dialFront(c api.Candidate, listed []string, public *bool) dialFunc {
	isListed := func(host string) bool {
		return slices.ContainsFunc(listed, func(have string) bool { return expose.Canonical(have) == host })
	}
	return func(ctx context.Context, network, _ string) (net.Conn, error) {
		addrs, err := l.Resolve(ctx, "ip", c.Address)
		if err != nil {
			return nil, err
		}
		for i := range addrs {
			addrs[i] = addrs[i].Unmap()
		}
		*public = slices.ContainsFunc(addrs, model.IsPublic)
		err = errors.New("not tried, as it leads to a private address that is not the front's")
		addrs = slices.DeleteFunc(addrs, func(addr netip.Addr) bool {
			return !addr.IsGlobalUnicast() || !model.IsPublic(addr) && !isListed(c.Address) && !isListed(addr.String())
		})
		slices.SortFunc(addrs, netip.Addr.Compare)
		for _, addr := range addrs[:min(len(addrs), 4)] {
			var conn net.Conn
			if conn, err = l.Dial(ctx, network, netip.AddrPortFrom(addr, c.Port).String()); err == nil {
				return conn, nil
			}
		}
		return nil, err
	}
}

func shake(ctx context.Context, p probe, dial dialFunc) expose.Answer {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	conn, err := dial(ctx, "tcp", p.address)
	if err != nil {
		return expose.Answer{Failure: plainly(err)}
	}
	var leaf *x509.Certificate
	client := tls.Client(conn, &tls.Config{
		// Nothing is sent. The certificate is what is being asked for.
		ServerName: p.serverName, InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			leaf = state.PeerCertificates[0]
			return nil
		},
	})
	defer client.Close()
	// A server may insist on a client's certificate, after it has shown its own.
	if err := client.HandshakeContext(ctx); leaf == nil {
		return expose.Answer{Failure: plainly(err)}
	}
	return expose.Answer{Leaf: tenantca.Describe(leaf)}
}

// plainly leaves out source ports, which would change the status with every probe.
func plainly(err error) string {
	if dns, ok := errors.AsType[*net.DNSError](err); ok {
		if dns.IsNotFound {
			return "the name is not in the DNS"
		}
		return "the name cannot be looked up"
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Sprintf("no answer in %v", probeTimeout)
	case errors.Is(err, io.EOF), errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE):
		return "the connection was closed"
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err
	}
	return err.Error()
}
