package cli

import (
	"context"
	"net"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twillnet/twill/internal/admin"
)

// startingAgent is not ready, with a problem that quotes a token, until it is told to be.
type startingAgent struct {
	admin.Agent
	ready atomic.Bool
}

func (a *startingAgent) Status(context.Context) (admin.Status, error) {
	if a.ready.Load() {
		return admin.Status{Ready: true}, nil
	}
	return admin.Status{Problems: []string{"refused " + sampleToken + "\nREADY=1"}}, nil
}

func TestSystemdIsToldEachStep(t *testing.T) {
	path := filepath.Join(t.TempDir(), "notify")
	socket, err := net.ListenPacket("unixgram", path)
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	t.Setenv("NOTIFY_SOCKET", path)
	expect := func(want string) {
		t.Helper()
		_ = socket.SetReadDeadline(time.Now().Add(30 * time.Second))
		got := make([]byte, 1024)
		if n, _, err := socket.ReadFrom(got); string(got[:n]) != want {
			t.Fatalf("systemd heard %q (%v), want %q", got[:n], err, want)
		}
	}
	signalled, signal := context.WithCancel(t.Context())
	defer signal()
	a := new(startingAgent)

	startAgain := tellSystemd(signalled, admin.Daemon{Agent: a})
	expect("STATUS=not ready: refused [token]; READY=1")
	a.ready.Store(true)
	expect("STATUS=ready\nREADY=1")
	startAgain()

	defer tellSystemd(signalled, admin.Daemon{Agent: a})()
	expect("STATUS=ready\nREADY=1") // and nothing of stopping
	signal()
	expect("STOPPING=1\nSTATUS=stopping")
}
