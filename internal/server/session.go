package server

import (
	"context"
	"errors"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/twillnet/twill/internal/control"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/wake"
	"github.com/twillnet/twill/internal/wire"
	"github.com/twillnet/twill/internal/wire/pb"
)

const helloTimeout = 10 * time.Second

// Session streams the view to one agent.
func (c *controlService) Session(stream pb.Control_SessionServer) error {
	caller := control.CallerOf(stream.Context())
	node, err := c.member(caller)
	if err != nil {
		return toStatus(err)
	}
	ctx, stop := context.WithCancelCause(stream.Context())
	defer stop(nil)

	// Recv and Send end only with this handler, so both run beside it.
	s := &session{controlService: c, stream: stream, caller: caller, node: node.ID(), name: node.Name, stop: stop, asked: make(chan struct{}, 1)}
	go func() { stop(s.run(ctx)) }()
	<-ctx.Done()

	err = context.Cause(ctx)
	if _, isStatus := status.FromError(err); isStatus {
		return err
	}
	if _, refusal := c.registry.Member(caller.Key); errors.Is(err, errRemoved) && refusal != nil {
		err = refusal
	}
	return toStatus(err)
}

type session struct {
	*controlService
	stream pb.Control_SessionServer
	caller control.Caller
	node   model.NodeID
	name   model.NodeName
	stop   context.CancelCauseFunc
	asked  chan struct{}
	rules  *subscription
	// calls is nil if the agent takes none.
	calls *control.Calls
}

func (s *session) run(ctx context.Context) error {
	if err := s.greet(ctx); err != nil {
		return err
	}
	w, snapshot, err := s.hub.watch(s.node, s.stop, s.calls)
	if err != nil {
		return err
	}
	defer s.hub.unwatch(s.node, w)
	s.rules = s.policies.subscribe(s.name)
	defer s.rules.close()
	go func() { s.stop(s.receive(ctx, w)) }()

	err = s.send(s.hub.briefing(s.node, w), snapshot)
	changed, rested := w.wake, time.NewTimer(0)
	defer rested.Stop()
	for err == nil {
		select {
		case <-ctx.Done():
			return nil
		case <-s.asked:
			err = s.stream.Send(&pb.ServerMessage{})
		case call := <-s.calls.Outgoing():
			err = s.stream.Send(&pb.ServerMessage{Body: &pb.ServerMessage_Call{Call: call}})
		case <-s.rules.wake:
			err = s.sendRules()
		case <-changed:
			briefing, news := s.hub.briefing(s.node, w), s.hub.changes(w)
			err, changed = s.send(briefing, news), nil
			rested.Reset(s.hub.pace(len(news.nodes)))
		case <-rested.C:
			changed = w.wake
		}
	}
	return err
}

func (s *session) greet(ctx context.Context) error {
	late := time.AfterFunc(helloTimeout, func() { s.stop(errors.New("no hello")) })
	first, err := s.stream.Recv()
	late.Stop()
	if err != nil {
		return err
	}
	if err := s.screen(s.caller, first.GetHello().GetProtocol()); err != nil {
		return err
	}
	profile, err := decodeProfile(first.GetHello().GetProfile())
	if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	if first.GetHello().GetTakesCalls() {
		s.calls = control.NewCalls(ctx)
	}
	go func() { // the view must flow also while the store cannot be written
		if err := s.registry.SetProfile(ctx, s.node, profile); err != nil && ctx.Err() == nil {
			s.log.Warn("cannot record a node's version and labels", "node", s.node, "error", err)
		}
	}()

	probeKey := s.probeKey.Public()
	welcome := &pb.Welcome{
		Protocol: wire.Version, Id: uint64(s.id), ProbeKey: probeKey[:],
		Port: uint32(s.config.Port), SecondPort: uint32(s.config.NodePort), WantsReports: s.follower != nil, HasPolicies: s.policies != nil,
	}
	for _, host := range s.config.Advertise {
		welcome.Hosts = append(welcome.Hosts, string(host))
	}
	return s.stream.Send(&pb.ServerMessage{Body: &pb.ServerMessage_Welcome{Welcome: welcome}})
}

func (s *session) send(briefing *pb.Briefing, d delta) error {
	if briefing != nil {
		if err := s.stream.Send(&pb.ServerMessage{Body: &pb.ServerMessage_Briefing{Briefing: briefing}}); err != nil {
			return err
		}
	}
	var scratch []byte // Send has copied it by the time that it returns
	for update, rest := d.Update, d.nodes; ; update = new(pb.Update) {
		rest, scratch = wire.Fill(update, rest, scratch)
		if err := s.stream.Send(&pb.ServerMessage{Body: &pb.ServerMessage_Update{Update: update}}); err != nil || len(rest) == 0 {
			return err
		}
	}
}

func (s *session) sendRules() error {
	message := s.rules.next()
	if message.Update == nil && len(message.Answers) == 0 {
		return nil
	}
	for _, part := range wire.EncodePolicy(message) {
		if err := s.stream.Send(&pb.ServerMessage{Body: &pb.ServerMessage_Policy{Policy: part}}); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) receive(ctx context.Context, w *watcher) error {
	// Each change of presence goes to every node, so one node may make fewer of those.
	pace, presencePace := rate.NewLimiter(50, 100), rate.NewLimiter(2, 20)
	defer s.allotter.sessionEnded(s.node, w)
	for pace.Wait(ctx) == nil {
		message, err := s.stream.Recv()
		if err != nil {
			return err
		}
		if err := s.take(ctx, w, message, presencePace); err != nil {
			return status.Error(codes.InvalidArgument, err.Error())
		}
	}
	return nil
}

// take fails for a message that is malformed, and passes over one of a later release.
func (s *session) take(ctx context.Context, w *watcher, message *pb.AgentMessage, presencePace *rate.Limiter) error {
	switch {
	case message.GetUsage() != nil:
		usage, err := wire.DecodeUsage(message.GetUsage())
		if err != nil {
			return err
		}
		s.allotter.setUsage(s.node, w, usage)
	case message.GetPolicyQuestion() != nil:
		question, err := wire.DecodeQuestion(message.GetPolicyQuestion())
		if err != nil {
			return err
		}
		s.rules.ask(ctx, question)
	case message.GetReply() != nil && s.calls != nil:
		s.calls.Take(message.GetReply())
	case message.GetReport() != nil:
		s.hub.setReport(w, wire.DecodeReport(message.GetReport()))
	case message.GetPresence() != nil:
		presence, err := wire.DecodePresence(message.GetPresence())
		if err != nil {
			return err
		}
		if presencePace.Wait(ctx) == nil {
			s.hub.setPresence(s.node, presence)
		}
	case wire.IsSignOfLife(message):
		wake.Nudge(s.asked)
	}
	return nil
}
