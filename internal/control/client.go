package control

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/policy"
	"github.com/twillnet/twill/internal/wake"
	"github.com/twillnet/twill/internal/wire"
	"github.com/twillnet/twill/internal/wire/pb"
)

const (
	maxServerMessage = 4 << 20
	joinTimeout      = 15 * time.Second
	// sessionPatience is longer than the relay stream's, as a new session costs a snapshot.
	sessionPatience = 1500 * time.Millisecond
)

// client runs gRPC over one connection. Its callers reconnect, not gRPC, so that
// they see why a connection failed.
func (d *Dialer) client(ctx context.Context) (_ pb.ControlClient, _ *Conn, release func(), _ error) {
	conn, err := d.Dial(ctx, ProtocolControl)
	if err != nil {
		return nil, nil, nil, err
	}
	var used atomic.Bool
	rpc, err := grpc.NewClient("passthrough:///twill",
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			if used.Swap(true) {
				return nil, net.ErrClosed
			}
			return conn, nil
		}),
		grpc.WithTransportCredentials(insecure.NewCredentials()), // conn is inside TLS
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxServerMessage)),
		grpc.WithMaxHeaderListSize(maxHeaderBytes), grpc.WithReadBufferSize(0),
	)
	if err != nil {
		return nil, nil, nil, errors.Join(err, conn.Close())
	}
	return pb.NewControlClient(rpc), conn, func() { _ = errors.Join(conn.Close(), rpc.Close()) }, nil
}

// plainError unwraps a server's answer from gRPC's status.
func plainError(err error) error {
	s, ok := status.FromError(err)
	if err == nil || !ok {
		return err
	}
	switch s.Code() {
	case codes.Unauthenticated, codes.InvalidArgument, codes.FailedPrecondition, codes.PermissionDenied:
		return &Refusal{Message: s.Message(), Removed: s.Code() == codes.PermissionDenied}
	default:
		return errors.New(s.Message())
	}
}

// Join asks for a certificate, either with a token or as a member.
func (d *Dialer) Join(ctx context.Context, request *pb.JoinRequest) (*x509.Certificate, error) {
	client, _, release, err := d.client(ctx)
	if err != nil {
		return nil, err
	}
	defer release()
	ctx, cancel := context.WithTimeout(ctx, joinTimeout)
	defer cancel()
	request.Protocol = wire.Version
	response, err := client.Join(ctx, request)
	if err != nil {
		return nil, plainError(err)
	}
	return x509.ParseCertificate(response.GetCertificate())
}

// JoinServer asks for a place in the store.
func (d *Dialer) JoinServer(ctx context.Context, request *pb.JoinServerRequest) (*pb.JoinServerResponse, error) {
	client, conn, release, err := d.client(ctx)
	if err != nil {
		return nil, err
	}
	defer release()
	ctx, cancel := context.WithTimeout(ctx, joinTimeout)
	defer cancel()
	request.Protocol, request.Dialled = wire.Version, ""
	if !d.behindProxy.Load() && remoteAddr(conn).Port() == d.Address.Port { // an HTTP proxy has a port of its own
		request.Dialled = remoteAddr(conn).Addr().String() // a name may come to mean another server
	}
	response, err := client.JoinServer(ctx, request)
	return response, plainError(err)
}

// Welcome is what a server says of itself at the start of a session.
type Welcome struct {
	ID       model.NodeID
	ProbeKey model.Key
	Hosts    []Host
	// Port has the relay and STUN. SecondPort, unless zero, has STUN.
	Port, SecondPort uint16
	// HasPolicies says that it answers questions of NetworkPolicy.
	WantsReports, HasPolicies bool
	Epoch                     pki.Epoch
}

// Session is an agent's side of its control stream.
type Session struct {
	Profile *pb.Profile
	// Presence is sent at the start, and again whenever PresenceChanged receives.
	Presence        func() model.Presence
	PresenceChanged <-chan struct{}
	// These are sent as they come.
	Reports   <-chan model.Report
	Usages    <-chan model.Usage
	Questions <-chan policy.Question
	// Doubt asks for a check that the server still answers.
	Doubt <-chan struct{}

	OnWelcome  func(Welcome)
	OnBriefing func(model.Briefing)
	OnUpdate   func(model.Update)
	// OnPolicy is needed only with Questions.
	OnPolicy func(policy.Message)
	// OnAnswer, if set, follows each sign of life, and so all that the server sent before it.
	OnAnswer func()
	// OnCall, if set, answers a server's calls. Several may run at once.
	OnCall func(ctx context.Context, question []byte) (answer []byte, _ error)
}

// Run holds a session until it fails or ctx ends.
func (d *Dialer) Run(ctx context.Context, s Session) error {
	client, conn, release, err := d.client(ctx)
	if err != nil {
		return err
	}
	defer release()
	group, ctx := errgroup.WithContext(ctx)
	stream, err := client.Session(ctx)
	if err != nil {
		return plainError(err)
	}
	ask, calls := make(chan struct{}, 1), newCallee(ctx, s.OnCall)
	group.Go(func() error {
		return plainError(s.receive(stream, pki.EpochOf(conn.ConnectionState().PeerCertificates[0]), calls))
	})
	group.Go(func() error { s.send(ctx, stream, ask, calls.replies); return nil })
	group.Go(func() error { return conn.Watch(ctx, func() { wake.Nudge(ask) }, s.Doubt, sessionPatience) })
	return group.Wait()
}

// send returns when the stream ends. It is receive that learns why.
func (s Session) send(ctx context.Context, stream pb.Control_SessionClient, ask <-chan struct{}, replies <-chan *pb.Reply) {
	presence := func() *pb.AgentMessage {
		return &pb.AgentMessage{Body: &pb.AgentMessage_Presence{Presence: wire.EncodePresence(s.Presence())}}
	}
	if stream.Send(&pb.AgentMessage{Body: &pb.AgentMessage_Hello{Hello: &pb.Hello{Protocol: wire.Version, Profile: s.Profile, TakesCalls: s.OnCall != nil}}}) != nil {
		return
	}
	for next := presence(); stream.Send(next) == nil; {
		select {
		case <-ctx.Done():
			return
		case <-ask:
			next = &pb.AgentMessage{}
		case <-s.PresenceChanged:
			next = presence()
		case usage := <-s.Usages:
			next = &pb.AgentMessage{Body: &pb.AgentMessage_Usage{Usage: wire.EncodeUsage(usage)}}
		case question := <-s.Questions:
			next = &pb.AgentMessage{Body: &pb.AgentMessage_PolicyQuestion{PolicyQuestion: wire.EncodeQuestion(question)}}
		case reply := <-replies:
			next = &pb.AgentMessage{Body: &pb.AgentMessage_Reply{Reply: reply}}
		case report := <-s.Reports:
			next = &pb.AgentMessage{Body: &pb.AgentMessage_Report{Report: wire.EncodeReport(report)}}
		}
	}
}

func (s Session) receive(stream pb.Control_SessionClient, epoch pki.Epoch, calls *callee) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	welcome, err := decodeWelcome(first.GetWelcome())
	if err != nil {
		return err
	}
	welcome.Epoch = epoch
	s.OnWelcome(welcome)

	var update model.Update
	var rules wire.PolicyJoiner
	for {
		message, err := stream.Recv()
		if err != nil {
			return err
		}
		if wire.IsSignOfLife(message) && s.OnAnswer != nil {
			s.OnAnswer()
		}
		if call := message.GetCall(); call != nil && s.OnCall != nil {
			calls.take(call)
		}
		if message.GetBriefing() != nil {
			briefing, err := wire.DecodeBriefing(message.GetBriefing())
			if err != nil {
				return fmt.Errorf("the server sent a malformed briefing: %w", err)
			}
			s.OnBriefing(briefing)
		}
		if part := message.GetPolicy(); part != nil && s.OnPolicy != nil {
			if whole, err := rules.Add(part); err != nil {
				return fmt.Errorf("the server sent malformed rules: %w", err)
			} else if whole != nil {
				s.OnPolicy(*whole)
			}
		}
		part := message.GetUpdate()
		if part == nil {
			continue
		}
		if err := wire.AppendUpdate(&update, part); err != nil {
			return fmt.Errorf("the server sent a malformed view: %w", err)
		}
		if !part.GetMore() {
			s.OnUpdate(update)
			update = model.Update{}
		}
	}
}

func decodeWelcome(in *pb.Welcome) (Welcome, error) {
	if in.GetProtocol() > wire.Version {
		return Welcome{}, &Refusal{Message: fmt.Sprintf("the server speaks protocol version %d, but this twill only up to %d: upgrade twill on this node", in.GetProtocol(), wire.Version)}
	}
	key, err := model.KeyFromBytes(in.GetProbeKey())
	if err != nil || in.GetId() == 0 {
		return Welcome{}, errors.New("the server sent a malformed welcome")
	}
	w := Welcome{ID: model.NodeID(in.GetId()), ProbeKey: key, Port: uint16(in.GetPort()), SecondPort: uint16(in.GetSecondPort()), WantsReports: in.GetWantsReports()}
	w.HasPolicies = in.GetHasPolicies()
	for _, text := range in.GetHosts() {
		if host, err := ParseHost(text); err == nil && len(w.Hosts) < model.MaxHosts {
			w.Hosts = append(w.Hosts, host)
		}
	}
	return w, nil
}
