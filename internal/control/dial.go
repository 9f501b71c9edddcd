package control

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"

	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/pki"
)

// Protocol is what runs inside a connection. It is chosen by TLS's ALPN.
type Protocol string

// The protocols.
const (
	ProtocolControl Protocol = "twill-control"
	ProtocolRelay   Protocol = "twill-relay"
)

const (
	websocketProtocol = "twill"
	// dialTimeout covers TCP, a proxy, and up to two TLS handshakes.
	dialTimeout = 10 * time.Second
)

// Refusal is an answer that asking again will not change.
type Refusal struct {
	Message string
	// Removed says that the node was deleted from the cluster.
	Removed bool
}

func (r *Refusal) Error() string { return r.Message }

var (
	// ErrOtherServer is for a Dialer that wants one by name.
	ErrOtherServer = errors.New("another of the cluster's servers answers there")
	// ErrGateway is a reverse proxy's answer in the server's place.
	ErrGateway    = errors.New("a reverse proxy answers there, and does not reach the server")
	errSuperseded = errors.New("the server there is from before the cluster was restored")
)

// Dialer connects to one server.
type Dialer struct {
	Address Address
	Pin     pki.Pin
	// Server, unless empty, is the only one of the cluster's that will do.
	Server model.NodeName
	// Met, if set, hears the name of each of the cluster's servers that proves itself, wanted or not.
	Met func(model.NodeName, Address)
	// Certificate returns the node's certificate of the moment.
	Certificate func() *tls.Certificate
	// Mark is put on the connections' packets, unless it is zero.
	Mark int

	// behindProxy remembers that the address is that of a reverse proxy.
	behindProxy atomic.Bool
	// stalls counts the handshakes that have timed out on an open connection.
	stalls atomic.Uint32
}

// segmentSize keeps TCP clear of paths that drop large packets in silence, which
// the kernel by default never gets over. The usual size fits in 1,200 bytes with
// IPv6's headers. After a stall, every other attempt takes the least that is common.
func (d *Dialer) segmentSize() int {
	if d.stalls.Load()%2 == 1 {
		return 512
	}
	return 1140
}

// Dial returns an authenticated connection. Where the address turns out to be a
// reverse proxy's, twill's TLS runs inside a WebSocket.
func (d *Dialer) Dial(ctx context.Context, protocol Protocol) (*Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()

	if !d.behindProxy.Load() {
		raw, err := d.dialTCP(ctx)
		if err != nil {
			return nil, err
		}
		conn, err := d.handshake(ctx, raw, protocol)
		var clock *pki.ClockError
		if err == nil || errors.As(err, &clock) || errors.Is(err, ErrOtherServer) || errors.Is(err, errSuperseded) || ctx.Err() != nil {
			return conn, err
		}
	}
	raw, _, err := d.dialWebSocket(ctx)
	var conn *Conn
	if err == nil {
		conn, err = d.handshake(ctx, raw, protocol)
	}
	d.behindProxy.Store(err == nil || errors.Is(err, ErrOtherServer))
	if errors.Is(err, pki.ErrForeign) {
		return nil, &Refusal{Message: fmt.Sprintf("the server at %s has another CA than the one that the token names: check --server, and use a token of that server or, if the cluster's CA has been replaced, run 'twill trust-ca'", d.Address)}
	}
	return conn, err
}

func (d *Dialer) handshake(ctx context.Context, raw net.Conn, protocol Protocol) (*Conn, error) {
	watched := &watchedConn{Conn: raw}
	conn := tls.Client(watched, &tls.Config{
		MinVersion:           tls.VersionTLS13,
		ServerName:           string(d.Address.Host), // for proxies that route by name
		NextProtos:           []string{string(protocol)},
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return d.Certificate(), nil },
		// The standard check is by address. This one is by CA and role.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			return pki.VerifyServer(state.PeerCertificates, d.Pin, time.Now())
		},
	})
	start := time.Now()
	if err := conn.HandshakeContext(ctx); err != nil {
		if errors.Is(err, context.DeadlineExceeded) {
			d.stalls.Add(1)
		}
		_ = raw.Close()
		return nil, fmt.Errorf("TLS with %s: %w", d.Address, err)
	}
	// These checks come after the handshake, which shows such a server that it has been replaced.
	theirs := conn.ConnectionState().PeerCertificates[0]
	if pki.EpochOf(theirs) < pki.EpochOf(d.Certificate().Leaf) {
		_ = raw.Close()
		return nil, fmt.Errorf("%s: %w", d.Address, errSuperseded)
	}
	name, err := model.ParseNodeName(theirs.Subject.CommonName)
	if err == nil && d.Met != nil {
		d.Met(name, d.Address)
	}
	if d.Server != "" && name != d.Server {
		_ = raw.Close()
		return nil, fmt.Errorf("%s: %w", d.Address, ErrOtherServer)
	}
	return &Conn{Conn: conn, watched: watched, roundTrip: time.Since(start)}, nil
}

// Visit connects as through a reverse proxy, and hangs up. It returns the server's time, unless there
// really is such a proxy. With no Pin it does not check whose server that is.
func (d *Dialer) Visit(ctx context.Context) (date time.Time, _ error) {
	raw, date, err := d.dialWebSocket(ctx)
	if err != nil {
		return date, err
	}
	defer func() { go raw.Close() }() //nolint:errcheck // closing a WebSocket waits for the far end
	if d.Pin != (pki.Pin{}) {
		_, err = d.handshake(ctx, raw, ProtocolControl)
	}
	return date, err
}

func (d *Dialer) dialWebSocket(ctx context.Context) (_ net.Conn, date time.Time, err error) {
	// Package http would say of a dial that runs out of time only that it has, and not at which step.
	raw, err := d.dialTCP(ctx)
	if err != nil {
		return nil, date, fmt.Errorf("reach %s: %w", d.Address, err)
	}
	defer func() {
		if err != nil {
			_ = raw.Close()
		}
	}()
	transport := &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) { return raw, nil },
		// The proxy is not trusted with anything: twill's own TLS runs through it.
		TLSClientConfig:        &tls.Config{InsecureSkipVerify: true},
		MaxResponseHeaderBytes: maxHeaderBytes,
	}
	defer transport.CloseIdleConnections()
	client := &http.Client{Transport: transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}

	ws, response, err := websocket.Dial(ctx, d.Address.String()+"/", //nolint:bodyclose // the library owns the body
		&websocket.DialOptions{HTTPClient: client, Subprotocols: []string{websocketProtocol}})
	var notTLS tls.RecordHeaderError
	switch {
	case err == nil:
		return websocket.NetConn(context.WithoutCancel(ctx), ws, websocket.MessageBinary), serversDate(response), nil
	case errors.Is(err, http.ErrSchemeMismatch), errors.As(err, &notTLS),
		response != nil && response.StatusCode < http.StatusInternalServerError && response.StatusCode != http.StatusTooManyRequests:
		return nil, date, &Refusal{Message: fmt.Sprintf("%s is not a twill server, nor a proxy that passes WebSockets to one: check the host and port of --server (twill's default port is 7350)", d.Address)}
	}
	if response != nil {
		return nil, date, fmt.Errorf("reach %s: %w: %s", d.Address, ErrGateway, response.Status)
	}
	if layers, ok := errors.AsType[*url.Error](err); ok {
		err = layers.Err
	}
	return nil, date, fmt.Errorf("reach %s: %w", d.Address, err)
}

// serversDate is zero unless the TLS has ended at a twill server, since a reverse proxy may write its own Date.
func serversDate(response *http.Response) time.Time {
	date, err := http.ParseTime(response.Header.Get("Date"))
	if err != nil || response.TLS == nil || len(response.TLS.PeerCertificates) != 2 {
		return time.Time{}
	}
	if chain := response.TLS.PeerCertificates; pki.Verify(chain[0], chain[1], pki.RoleServer, chain[0].NotBefore) != nil {
		return time.Time{}
	}
	return date
}
