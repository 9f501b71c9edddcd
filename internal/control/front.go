package control

import (
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/coder/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/tap"

	"github.com/twillnet/twill/internal/limit"
	"github.com/twillnet/twill/internal/wire/pb"
)

// The limits of a server's TCP port.
const (
	// Many nodes may share one NAT or proxy, and each makes two connections.
	connectsPerSecond = 100
	connectBurst      = 400
	maxConnections    = 1 << 15
	handshakeTimeout  = 10 * time.Second
	maxAgentMessage   = 64 << 10
)

// Listen opens a server's TCP port.
func Listen(ctx context.Context, port uint16) (net.Listener, error) {
	config := net.ListenConfig{KeepAlive: -1, Control: func(_, _ string, raw syscall.RawConn) error { return tune(raw, 0, 0) }}
	return config.Listen(ctx, "tcp", ":"+strconv.Itoa(int(port)))
}

// Front serves everything on a server's one TCP port: twill's TLS, either bare
// or inside a WebSocket from a reverse proxy.
type Front struct {
	// Certificate returns the server's chain of the moment.
	Certificate func() (*tls.Certificate, error)
	Control     pb.ControlServer
	// Shown, if set, sees each certificate whose key a caller has proved.
	Shown func(*x509.Certificate)
	// Relay owns a relay connection until it returns.
	Relay func(context.Context, *Conn)

	toGRPC, toHTTP, upgraded *handover
	running                  sync.WaitGroup
}

// Serve accepts connections until ctx ends, and closes listener.
func (f *Front) Serve(ctx context.Context, listener net.Listener) error {
	ctx, cancel := context.WithCancel(ctx)
	f.toGRPC, f.toHTTP, f.upgraded = newHandover(listener.Addr()), newHandover(listener.Addr()), newHandover(listener.Addr())
	rpc := grpc.NewServer(
		grpc.Creds(handshakeDone{insecure.NewCredentials()}),
		grpc.MaxRecvMsgSize(maxAgentMessage), grpc.MaxHeaderListSize(maxHeaderBytes), grpc.MaxConcurrentStreams(4),
		grpc.ConnectionTimeout(handshakeTimeout), grpc.WaitForHandlers(true), grpc.InTapHandle(boundJoin),
		grpc.ReadBufferSize(0), // TLS already buffers
		grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionIdle: handshakeTimeout, Time: silenceLimit, Timeout: keepAlive}),
	)
	pb.RegisterControlServer(rpc, f.Control)
	web := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { f.upgrade(ctx, w, r) }),
		// This covers a body that never comes, too. An upgrade lifts it.
		ReadTimeout: handshakeTimeout, MaxHeaderBytes: maxHeaderBytes,
		ErrorLog: log.New(io.Discard, "", 0), // scanners would fill the log
	}
	web.SetKeepAlivesEnabled(false)
	f.running.Go(func() { _ = rpc.Serve(f.toGRPC) })
	f.running.Go(func() { _ = web.Serve(f.toHTTP) })
	// Closing an http.Server does not wait for its handlers, so WebSockets are not run in them.
	f.running.Go(func() {
		for conn, err := f.upgraded.Accept(); err == nil; conn, err = f.upgraded.Accept() {
			f.running.Go(func() { f.route(ctx, conn, false) })
		}
	})
	f.running.Go(func() {
		<-ctx.Done()
		_ = errors.Join(listener.Close(), web.Close(), f.upgraded.Close())
		rpc.Stop()
	})
	defer f.running.Wait()
	defer cancel()
	return f.accept(ctx, limit.Listener(listener, limit.NewBySource(connectsPerSecond, connectBurst), maxConnections))
}

// boundJoin keeps a stranger from holding a call open by never sending its request.
func boundJoin(ctx context.Context, call *tap.Info) (context.Context, error) {
	if call.FullMethodName == pb.Control_Session_FullMethodName {
		return ctx, nil
	}
	bounded, cancel := context.WithTimeout(ctx, joinTimeout)
	context.AfterFunc(ctx, cancel)
	return bounded, nil
}

func (f *Front) accept(ctx context.Context, listener net.Listener) error {
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	for {
		conn, err := listener.Accept()
		switch {
		case err != nil && ctx.Err() != nil:
			return nil //nolint:nilerr // the listener was closed on purpose
		case errors.Is(err, net.ErrClosed):
			return err
		case err != nil:
			time.Sleep(100 * time.Millisecond) // out of descriptors, most likely
		default:
			f.running.Go(func() { f.route(ctx, conn, true) })
		}
	}
}

// route hands a new connection to the protocol that it asks for.
func (f *Front) route(ctx context.Context, raw net.Conn, allowHTTP bool) {
	handshake, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	keep := context.AfterFunc(handshake, func() { _ = raw.Close() })

	const tlsHandshakeRecord = 0x16
	first := make([]byte, 1)
	if _, err := io.ReadFull(raw, first); err != nil {
		return
	}
	watched := &watchedConn{Conn: &rewoundConn{Conn: raw, unread: first}}
	if first[0] != tlsHandshakeRecord {
		if allowHTTP && keep() {
			f.toHTTP.give(watched)
		}
		return
	}
	conn := &Conn{watched: watched, Conn: tls.Server(watched, &tls.Config{
		MinVersion:     tls.VersionTLS13,
		NextProtos:     []string{string(ProtocolControl), string(ProtocolRelay), "http/1.1"},
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return f.Certificate() },
		// Applicants have no certificate from the CA yet, so each call checks for itself.
		ClientAuth:             tls.RequestClientCert,
		SessionTicketsDisabled: true,
	})}
	if conn.Handshake() != nil {
		return
	}
	state := conn.ConnectionState()
	if f.Shown != nil && hasIdentity(state) {
		f.Shown(state.PeerCertificates[0])
	}
	switch protocol := Protocol(state.NegotiatedProtocol); {
	case protocol != ProtocolControl && protocol != ProtocolRelay:
		if allowHTTP && keep() {
			f.toHTTP.give(conn)
		}
	case !hasIdentity(state) || !keep():
	case protocol == ProtocolControl:
		f.toGRPC.give(conn)
	default:
		watch, stop := context.WithCancel(ctx)
		defer stop()
		f.running.Go(func() { conn.closeWhenSilent(watch) })
		f.Relay(ctx, conn)
		_ = conn.Close()
	}
}

func hasIdentity(state tls.ConnectionState) bool {
	if len(state.PeerCertificates) == 0 {
		return false
	}
	_, ok := state.PeerCertificates[0].PublicKey.(ed25519.PublicKey)
	return ok
}

func (f *Front) upgrade(ctx context.Context, w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Sec-WebSocket-Protocol") != websocketProtocol {
		http.Error(w, "This is a twill server. Join it with: twill agent --server URL --token TOKEN", http.StatusUpgradeRequired)
		return
	}
	if ws, err := websocket.Accept(w, r, &websocket.AcceptOptions{Subprotocols: []string{websocketProtocol}}); err == nil {
		f.upgraded.give(websocket.NetConn(ctx, ws, websocket.MessageBinary))
	}
}

// rewoundConn gives back the bytes that were read to tell TLS from HTTP.
type rewoundConn struct {
	net.Conn
	unread []byte
}

func (c *rewoundConn) Read(b []byte) (int, error) {
	if n := copy(b, c.unread); n > 0 {
		c.unread = c.unread[n:]
		return n, nil
	}
	return c.Conn.Read(b)
}

// handshakeDone tells gRPC who is on a connection that is already inside TLS.
type handshakeDone struct {
	credentials.TransportCredentials
}

func (handshakeDone) ServerHandshake(conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	return conn, conn.(*Conn).Caller(), nil
}

// AuthType makes a Caller gRPC's AuthInfo.
func (Caller) AuthType() string { return "twill" }

// CallerOf returns who made the call that ctx belongs to.
func CallerOf(ctx context.Context) Caller {
	p, _ := peer.FromContext(ctx)
	return p.AuthInfo.(Caller)
}
