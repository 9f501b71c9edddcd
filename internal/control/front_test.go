package control

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/twillnet/twill/internal/wire"
	"github.com/twillnet/twill/internal/wire/pb"
)

func TestOversizedRequestNeverReachesTheService(t *testing.T) {
	s := goodServer().start(t)
	_, err := s.dialer(s.address).Join(t.Context(), &pb.JoinRequest{Name: strings.Repeat("x", maxAgentMessage)})
	if wantError(t, err, "larger than max", false); len(s.callers) > 0 {
		t.Error("the service was called")
	}
}

func TestCallerWithNoKeyIsCutOff(t *testing.T) {
	s := goodServer().start(t)
	d := s.dialer(s.address)
	d.Certificate = func() *tls.Certificate { return new(tls.Certificate) }
	for _, protocol := range []Protocol{ProtocolControl, ProtocolRelay} {
		conn := must(d.Dial(t.Context(), protocol))
		_ = conn.SetDeadline(time.Now().Add(patience))
		_, _ = conn.Write([]byte("hello"))
		if _, err := conn.Read(make([]byte, 1)); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("%s: got %v", protocol, err)
		}
		_ = conn.Close()
	}
}

// inMemory runs a server in simulated time.
func inMemory(t *testing.T, test func(t *testing.T, s *testServer, connect func() net.Conn)) {
	synctest.Test(t, func(t *testing.T) {
		listener := newHandover(&net.TCPAddr{})
		test(t, goodServer().serve(t, listener), func() net.Conn {
			near, far := net.Pipe()
			t.Cleanup(func() { _ = near.Close() })
			listener.give(far)
			_ = near.SetDeadline(time.Now().Add(3 * silenceLimit))
			return near
		})
		time.Sleep(time.Second) // for the relay's tidying
	})
}

func TestSilentConnectionsAreClosed(t *testing.T) {
	inMemory(t, func(t *testing.T, s *testServer, connect func() net.Conn) {
		for _, start := range []string{"", "\x16\x03", "GET / HT", "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 10\r\n\r\n"} {
			conn := connect()
			if start != "" {
				must(io.WriteString(conn, start))
			}
			if _, err := io.ReadAll(conn); err != nil {
				t.Errorf("after %q: %v", start, err)
			}
		}
		for _, protocol := range []Protocol{ProtocolControl, ProtocolRelay} {
			if _, err := io.ReadAll(must(s.dialer(Address{}).handshake(t.Context(), connect(), protocol))); err != nil {
				t.Errorf("%s: %v", protocol, err)
			}
		}
	})
}

func TestAJoinWithNoRequestIsEnded(t *testing.T) {
	inMemory(t, func(t *testing.T, s *testServer, connect func() net.Conn) {
		conn := must(s.dialer(Address{}).handshake(t.Context(), connect(), ProtocolControl))
		rpc := must(grpc.NewClient("passthrough:///twill", grpc.WithTransportCredentials(insecure.NewCredentials()),
			grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return conn, nil })))
		defer rpc.Close()
		start := time.Now()
		call := must(rpc.NewStream(t.Context(), &grpc.StreamDesc{ClientStreams: true}, pb.Control_Join_FullMethodName))
		if err := call.RecvMsg(new(pb.JoinResponse)); err == nil || time.Since(start) != joinTimeout {
			t.Errorf("the call ended after %v with %v", time.Since(start), err)
		}
	})
}

func TestConnectionsAreRationed(t *testing.T) {
	inMemory(t, func(t *testing.T, _ *testServer, connect func() net.Conn) {
		for _, want := range []int{connectBurst, connectsPerSecond} {
			accepted := 0
			for range want + 10 {
				if _, err := connect().Write([]byte{0x16}); err == nil {
					accepted++
				}
			}
			if accepted != want {
				t.Errorf("accepted %d, want %d", accepted, want)
			}
			time.Sleep(time.Second)
		}
	})
}

func TestShutdownWaitsForHandlersAndLeavesNoGoroutines(t *testing.T) {
	for _, websocket := range []bool{false, true} {
		s := goodServer()
		s.script = []*pb.ServerMessage{welcome(wire.Version)}
		d, heard, ended := s.dialer(s.start(t).address), make(chan string), make(chan error)
		d.behindProxy.Store(websocket)
		conn := echo(t, d)
		go func() { ended <- follow(t.Context(), d, heard) }()
		<-heard
		defer must(net.Dial("tcp", s.address.HostPort())).Close()

		if s.stop(); s.relaying.Load() != 0 {
			t.Errorf("WebSocket %v: Serve returned before its relay did", websocket)
		}
		<-ended
		_ = conn.Close()
	}

	for deadline := time.Now().Add(patience); ; time.Sleep(10 * time.Millisecond) {
		stacks := make([]byte, 1<<20)
		_, others, _ := strings.Cut(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") // this goroutine comes first
		if !strings.Contains(others, "internal/control.") && !strings.Contains(others, "grpc") && !strings.Contains(others, "websocket") {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("goroutines are left:\n%s", others)
		}
	}
}
