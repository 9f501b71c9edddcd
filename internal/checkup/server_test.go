package checkup

import (
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/twillnet/twill/internal/control"
	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/wire/pb"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func addressOf(addr net.Addr) control.Address { return must(control.ParseAddress(addr.String())) }

// startServer runs one named "a", whose certificate is from a time.
func startServer(t *testing.T, issued time.Time) (control.Address, pki.Pin) {
	ca, key := must(must(pki.NewAuthority()).Load()), pki.NewKey()
	leaf := must(ca.Issue(pki.Subject{Role: pki.RoleServer, Name: "a", Key: key.Public().(ed25519.PublicKey)}, issued, time.Hour))
	chain := &tls.Certificate{Certificate: [][]byte{leaf.Raw, ca.Certificate.Raw}, PrivateKey: key}
	front := &control.Front{Control: pb.UnimplementedControlServer{}, Certificate: func() (*tls.Certificate, error) { return chain, nil }}
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	var serving sync.WaitGroup
	serving.Go(func() { _ = front.Serve(t.Context(), listener) })
	t.Cleanup(serving.Wait)
	return addressOf(listener.Addr()), ca.Pin()
}

func TestACertificateTellsTheTimeBehindAReverseProxy(t *testing.T) {
	const year = 365 * 24 * time.Hour
	for _, ahead := range []time.Duration{-year, year} {
		server, pin := startServer(t, time.Now().Add(-ahead))
		target := &url.URL{Scheme: "http", Host: server.HostPort()}
		proxy := httptest.NewTLSServer(&httputil.ReverseProxy{Transport: &http.Transport{}, Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(target) }})
		defer proxy.Close()
		got := Server(t.Context(), "a", []control.Address{addressOf(proxy.Listener.Addr())}, pin)
		if got.Reach != diagnose.ReachOpen || got.Ahead == nil || (*got.Ahead-ahead).Abs() > year/10 {
			t.Errorf("%v ahead: got %+v", ahead, got)
		}
	}
}

func TestAnotherServerIsNotTheFailureThatIsNamed(t *testing.T) {
	other, pin := startServer(t, time.Now())
	foreign, _ := startServer(t, time.Now())
	if got := Server(t.Context(), "b", []control.Address{other, foreign}, pin); got.Reach != diagnose.ReachForeign || got.Address != foreign.String() {
		t.Errorf("got %+v", got)
	}
}

func TestASilentResolverIsNotASilentPort(t *testing.T) {
	silent := must(net.ListenPacket("udp", "127.0.0.1:0"))
	defer silent.Close()
	defer func(usual *net.Resolver) { net.DefaultResolver = usual }(net.DefaultResolver)
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return net.DialUDP("udp", nil, silent.LocalAddr().(*net.UDPAddr))
	}}
	t.Setenv("NO_PROXY", "*")
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if got := Server(ctx, "a", []control.Address{{Host: "control.test", Port: 7350}}, pki.Pin{}); got.Reach != diagnose.ReachUnresolved {
		t.Errorf("got %+v", got)
	}
}

func TestALackOfRoutesIsKnownOnWindowsToo(t *testing.T) {
	for _, errno := range []syscall.Errno{syscall.ENETUNREACH, 10051} {
		err := &net.OpError{Op: "dial", Net: "tcp", Err: os.NewSyscallError("connect", errno)}
		if reach, _ := reachOf(control.Address{Host: "127.0.0.1", Port: 7350}, err); reach != diagnose.ReachUnroutable {
			t.Errorf("error %d: got %v", errno, reach)
		}
	}
}
