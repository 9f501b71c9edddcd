package control

import (
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/wake"
	"github.com/twillnet/twill/internal/wire"
	"github.com/twillnet/twill/internal/wire/pb"
)

func welcome(protocol uint32) *pb.ServerMessage {
	w := &pb.Welcome{Protocol: protocol, Id: 7, ProbeKey: make([]byte, 32), Hosts: []string{"Example.org", "not a host"}, Port: 7350}
	return &pb.ServerMessage{Body: &pb.ServerMessage_Welcome{Welcome: w}}
}

func update(u *pb.Update) *pb.ServerMessage {
	return &pb.ServerMessage{Body: &pb.ServerMessage_Update{Update: u}}
}

// follow holds a session, and passes on what it hears as text.
func follow(ctx context.Context, d *Dialer, heard chan<- string) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return d.Run(ctx, Session{
		Presence:  func() model.Presence { return model.Presence{} },
		OnWelcome: func(w Welcome) { heard <- fmt.Sprint(w.Hosts, w.Port) },
		OnUpdate:  func(u model.Update) { heard <- fmt.Sprint(u.Snapshot, len(u.Removed)) },
	})
}

func TestJoinProvesTheKeyAndTellsRefusalsFromOutages(t *testing.T) {
	for code, final := range map[codes.Code]bool{
		codes.Unauthenticated: true, codes.InvalidArgument: true, codes.FailedPrecondition: true, codes.PermissionDenied: true,
		codes.Unavailable: false, codes.ResourceExhausted: false,
	} {
		s := goodServer()
		s.refusal = status.Error(code, "the reason")
		d := s.dialer(s.start(t).address)
		_, err := d.Join(t.Context(), &pb.JoinRequest{})
		wantError(t, err, "the reason", final)
		if r, ok := errors.AsType[*Refusal](err); ok && r.Removed != (code == codes.PermissionDenied) {
			t.Errorf("%v: removed is %v", code, r.Removed)
		}
		if caller := <-s.callers; !caller.Key.Equal(d.Certificate().PrivateKey.(ed25519.PrivateKey).Public()) || !caller.Addr.Addr().IsLoopback() {
			t.Errorf("the caller is %x at %s", caller.Key, caller.Addr)
		}
	}
}

func TestSessionJoinsThePartsOfAnUpdate(t *testing.T) {
	s := goodServer()
	s.script = []*pb.ServerMessage{
		welcome(wire.Version), update(&pb.Update{Snapshot: true, More: true, Removed: []uint64{1}}), {},
		update(&pb.Update{Removed: []uint64{2}}), update(&pb.Update{Removed: []uint64{3}}), update(&pb.Update{Nodes: []*pb.Node{{}}}),
	}
	heard := make(chan string, 10)
	wantError(t, follow(t.Context(), s.dialer(s.start(t).address), heard), "malformed view", false)
	close(heard)
	for _, want := range []string{"[example.org] 7350", "true 2", "false 1", ""} {
		if got := <-heard; got != want {
			t.Errorf("heard %q, want %q", got, want)
		}
	}
}

func TestSessionRefusesWhatItCannotTake(t *testing.T) {
	for text, first := range map[string]*pb.ServerMessage{
		"upgrade twill on this node": welcome(wire.Version + 1),
		"malformed welcome":          update(&pb.Update{}),
		"larger than max":            update(&pb.Update{Nodes: []*pb.Node{{Name: strings.Repeat("x", maxServerMessage)}}}),
	} {
		s, heard := goodServer(), make(chan string, 1)
		s.script = []*pb.ServerMessage{first}
		if wantError(t, follow(t.Context(), s.dialer(s.start(t).address), heard), text, first.GetWelcome() != nil); len(heard) > 0 {
			t.Errorf("%s: heard %s", text, <-heard)
		}
	}
}

// Time is simulated here, so it can be asserted.
func TestWatch(t *testing.T) {
	const quick, never = 500 * time.Millisecond, time.Hour
	for name, c := range map[string]struct{ diesAt, doubtAt, foundAt time.Duration }{
		"a live server":            {never, time.Minute, never},
		"routine check":            {0, never, keepAlive + keepAlive/3},
		"doubt":                    {0, time.Second, time.Second + quick},
		"doubt in a routine check": {0, keepAlive + time.Second, keepAlive + time.Second + quick},
	} {
		synctest.Test(t, func(t *testing.T) {
			conn, doubt, start := &Conn{watched: new(watchedConn)}, make(chan struct{}, 1), time.Now()
			defer time.AfterFunc(c.doubtAt, func() { wake.Nudge(doubt) }).Stop()
			ctx, cancel := context.WithTimeout(t.Context(), never)
			defer cancel()
			err := conn.Watch(ctx, func() {
				if time.Since(start) < c.diesAt {
					conn.watched.reads.Add(1)
				}
			}, doubt, quick)
			if late := time.Since(start) - c.foundAt; late < 0 || late > 200*time.Millisecond || errors.Is(err, ErrSilent) != (c.diesAt != never) {
				t.Errorf("%s: got %v after %v", name, err, time.Since(start))
			}
		})
	}
}

// The agent would take a standby for current, though it has not answered.
func TestAMessageOfALaterReleaseIsNoSignOfLife(t *testing.T) {
	later := new(pb.ServerMessage)
	later.ProtoReflect().SetUnknown(protowire.AppendBytes(protowire.AppendTag(nil, 99, protowire.BytesType), nil))
	s := goodServer()
	s.script = []*pb.ServerMessage{welcome(wire.Version), later, {}, update(&pb.Update{})}
	ctx, stop := context.WithTimeout(t.Context(), patience)
	defer stop()
	answers, updated := 0, false
	_ = s.dialer(s.start(t).address).Run(ctx, Session{
		Presence: func() model.Presence { return model.Presence{} }, OnWelcome: func(Welcome) {},
		OnAnswer: func() { answers++ }, OnUpdate: func(model.Update) { updated = true; stop() },
	})
	if answers != 1 || !updated {
		t.Errorf("one sign of life was taken for %d, and the session went on: %v", answers, updated)
	}
}
