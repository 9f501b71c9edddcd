package control

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/proxy"
	"github.com/twillnet/twill/internal/wire/pb"
)

// reverseProxy ends TLS with a certificate of its own, and passes HTTP on to s.
func reverseProxy(t *testing.T, s *testServer) Address {
	target := &url.URL{Scheme: "http", Host: s.address.HostPort()}
	proxy := httptest.NewTLSServer(&httputil.ReverseProxy{Transport: &http.Transport{}, Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(target) }})
	t.Cleanup(proxy.Close)
	return addressOf(proxy.Listener.Addr())
}

func TestServerIsCheckedByPinRoleAndClock(t *testing.T) {
	for name, reach := range map[string]func(*testing.T, *testServer) Address{
		"direct":        func(_ *testing.T, s *testServer) Address { return s.address },
		"reverse proxy": reverseProxy,
	} {
		t.Run(name, func(t *testing.T) {
			good := goodServer().start(t)
			d := good.dialer(reach(t, good))
			echo(t, d)
			must(d.Join(t.Context(), &pb.JoinRequest{}))

			join := func(s, pinned *testServer) error {
				_, err := pinned.dialer(reach(t, s.start(t))).Join(t.Context(), &pb.JoinRequest{TokenSecret: "secret"})
				if len(s.callers) > 0 {
					t.Error("the token was given away")
				}
				return err
			}
			wantError(t, join(goodServer(), good), "another CA", true)
			node := newServer(pki.RoleNode, time.Now())
			wantError(t, join(node, node), "not that of a twill server", false)
			ahead := newServer(pki.RoleServer, time.Now().AddDate(5, 0, 0))
			if err := join(ahead, ahead); !errors.As(err, new(*pki.ClockError)) {
				t.Errorf("got %v, want the clock named", err)
			}
		})
	}
}

func TestSomethingElseAtTheAddress(t *testing.T) {
	for _, c := range []struct {
		start func(http.Handler) *httptest.Server
		code  int
		text  string
		final bool
	}{
		{httptest.NewServer, http.StatusOK, "not a twill server", true},
		{httptest.NewTLSServer, http.StatusNotFound, "not a twill server", true},
		{httptest.NewTLSServer, http.StatusBadGateway, "502", false}, // the server behind may come back
		{httptest.NewTLSServer, http.StatusTooManyRequests, "429", false},
	} {
		web := c.start(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(c.code) }))
		_, err := goodServer().dialer(addressOf(web.Listener.Addr())).Dial(t.Context(), ProtocolControl)
		wantError(t, err, c.text, c.final)
		web.Close()
	}
}

func setProxy(t *testing.T, proxy, exempt string) {
	for name, value := range map[string]string{"HTTPS_PROXY": proxy, "NO_PROXY": exempt} {
		t.Setenv(name, value)
		t.Setenv(strings.ToLower(name), value)
	}
}

func TestConnectProxy(t *testing.T) {
	s := goodServer().start(t)
	var tunnels atomic.Int64
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Header.Set("Authorization", r.Header.Get("Proxy-Authorization"))
		if user, password, _ := r.BasicAuth(); user != "alice" || password != "hunter/2" {
			w.WriteHeader(http.StatusProxyAuthRequired)
			return
		}
		if r.Method != http.MethodConnect || r.Host != "server.invalid:7350" {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		tunnels.Add(1)
		server := must(net.Dial("tcp", s.address.HostPort()))
		client, _, _ := http.NewResponseController(w).Hijack()
		fmt.Fprint(client, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(server, client); _ = server.Close() }()
		_, _ = io.Copy(client, server)
		_ = client.Close()
	}))
	defer proxy.Close()
	at := proxy.Listener.Addr().String()
	dial := func(login string, port uint16) error {
		setProxy(t, login+"@"+at, "")
		conn, err := s.dialer(Address{Host: "server.invalid", Port: port}).Dial(t.Context(), ProtocolRelay)
		if err == nil {
			return conn.Close()
		}
		if strings.Contains(err.Error(), "alice") || strings.Contains(err.Error(), "hunter") {
			t.Errorf("the login shows in: %v", err)
		}
		return err
	}

	if err := errors.Join(dial("http://alice:hunter%2F2", 7350), dial("alice:hunter%2F2", 7350)); err != nil || tunnels.Load() != 2 {
		t.Errorf("got %v, and %d tunnels", err, tunnels.Load())
	}
	wantError(t, dial("http://alice:hunter3", 7350), "check the user and password", false)
	wantError(t, dial("http://alice:hunter%2F2", 7351), "allow CONNECT", false)
}

func TestMalformedProxyIsRefusedUnlessExempt(t *testing.T) {
	for _, text := range []string{
		"socks5://alice:hunter@proxy:1080", "http://alice:hunter%zz@proxy", "http://alice:12/hunter@proxy", "http://alice:a@hunter#b@proxy", "http://",
	} {
		setProxy(t, text, "")
		_, err := (&Dialer{Address: Address{Host: "server.invalid", Port: 7350}}).dialTCP(t.Context())
		if wantError(t, err, "HTTPS_PROXY", true); strings.Contains(fmt.Sprint(err), "hunter") {
			t.Errorf("the password shows in: %v", err)
		}
		setProxy(t, text, "example.org,.invalid")
		if through, err := proxy.For("server.invalid:7350"); through != nil || err != nil {
			t.Errorf("%s despite NO_PROXY: %v, %v", text, through, err)
		}
	}
}

func TestVisitTakesNoTimeButTheServers(t *testing.T) {
	s := goodServer().start(t)
	proxied := reverseProxy(t, s)
	for _, pin := range []pki.Pin{s.ca.Pin(), {}} {
		direct, through := s.dialer(s.address), s.dialer(proxied)
		direct.Pin, through.Pin = pin, pin
		if date, err := direct.Visit(t.Context()); err != nil || time.Since(date).Abs() > patience {
			t.Errorf("the server says %v, %v", date, err)
		}
		if date, err := through.Visit(t.Context()); err != nil || !date.IsZero() {
			t.Errorf("a reverse proxy, which may write its own Date, says %v, %v", date, err)
		}
	}
}
