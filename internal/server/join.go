package server

import (
	"cmp"
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"regexp"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/twillnet/twill/internal/control"
	"github.com/twillnet/twill/internal/limit"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/registry"
	"github.com/twillnet/twill/internal/wire"
	"github.com/twillnet/twill/internal/wire/pb"
)

// These are not of the length of any other token's ID.
const (
	localTokenID   pki.TokenID = "local"
	accountTokenID pki.TokenID = "kubelet"
)

// controlService answers agents.
type controlService struct {
	pb.UnimplementedControlServer
	*Server
	calls *limit.BySource
	// refusalLog keeps strangers from filling the log.
	refusalLog *rate.Limiter
}

func newControlService(s *Server) *controlService {
	return &controlService{Server: s, calls: limit.NewBySource(50, 200), refusalLog: rate.NewLimiter(0.1, 10)}
}

// screen makes the checks that come before every call.
func (c *controlService) screen(caller control.Caller, protocol uint32) error {
	if !c.calls.Allow(time.Now(), caller.Addr.Addr()) {
		return status.Error(codes.ResourceExhausted, "the server has had too many requests from this address")
	}
	if protocol > wire.Version {
		return status.Errorf(codes.FailedPrecondition, "this node speaks protocol version %d, but the server only up to %d: upgrade the servers first", protocol, wire.Version)
	}
	return nil
}

// Join admits a machine, or renews a member's certificate.
func (c *controlService) Join(ctx context.Context, request *pb.JoinRequest) (*pb.JoinResponse, error) {
	caller := control.CallerOf(ctx)
	if err := c.screen(caller, request.GetProtocol()); err != nil {
		return nil, err
	}
	node, err := c.registry.Member(caller.Key)
	var refusal *registry.Refusal
	if errors.As(err, &refusal) && refusal.Reason == registry.ReasonUnauthenticated {
		node, err = c.admit(ctx, caller, request, err)
	}
	if err != nil {
		if c.refusalLog.Allow() {
			c.log.Warn("refused a machine", "from", caller.Addr, "reason", err)
		}
		return nil, toStatus(err)
	}
	subject := pki.Subject{Role: pki.RoleNode, Name: string(node.Name), Key: node.IdentityKey}
	certificate, err := c.registry.CA().Issue(subject, time.Now(), c.config.CertificateLifetime)
	if err != nil {
		return nil, toStatus(err)
	}
	return &pb.JoinResponse{Certificate: certificate.Raw}, nil
}

// admit takes a machine that is no member. notMember is the answer if it has nothing to show.
func (c *controlService) admit(ctx context.Context, caller control.Caller, request *pb.JoinRequest, notMember error) (registry.Node, error) {
	// A caller that hangs up must not leave it open whether it has joined.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 30*time.Second)
	defer cancel()

	node, networks, malformed := decodeApplicant(caller, request)
	former, departed := c.registry.Departed(node.Name)
	returning := departed && former.IdentityKey.Equal(caller.Key) && !c.config.InCluster
	var err error
	switch id, secret := pki.TokenID(request.GetTokenId()), request.GetTokenSecret(); {
	case request.GetAccountToken() != "":
		node.Token, err = accountTokenID, c.checkAccount(ctx, request.GetAccountToken(), node.Name)
	case returning:
		node.Token, err = former.Token, c.checkReturn(ctx, node.Name)
	case id == "":
		err = notMember
	case id == localTokenID && subtle.ConstantTimeCompare([]byte(secret), []byte(c.localToken.Secret)) == 1:
		node.Token, err = id, c.makeWayForOwnNode(ctx, node.Name)
	default:
		node.Token, err = id, c.registry.CheckToken(ctx, id, secret, pki.RoleNode, time.Now())
	}
	if err := cmp.Or(err, malformed); err != nil {
		return node, err
	}
	if c.config.InCluster {
		node, err = c.admitInCluster(ctx, node, networks)
	} else {
		node, err = c.registry.Admit(ctx, node, hostNetworks(networks))
	}
	if err == nil {
		c.log.Info("node joined", "node", node.Name, "from", caller.Addr, "token", node.Token, "blocks", node.Blocks)
	}
	return node, err
}

func decodeApplicant(caller control.Caller, request *pb.JoinRequest) (registry.Node, []model.Network, error) {
	node := registry.Node{IdentityKey: caller.Key}
	errs := make([]error, 4)
	node.Name, errs[0] = model.ParseNodeName(request.GetName())
	node.TunnelKey, errs[1] = model.KeyFromBytes(request.GetTunnelKey())
	node.ProbeKey, errs[2] = model.KeyFromBytes(request.GetProbeKey())
	node.Profile, errs[3] = decodeProfile(request.GetProfile())
	var networks []model.Network
	for _, n := range request.GetNetworks() {
		prefix, err := wire.DecodePrefix(n.GetPrefix())
		networks, errs = append(networks, model.Network{Link: n.GetLink(), Prefix: prefix}), append(errs, err)
	}
	if err := cmp.Or(errs...); err != nil {
		return node, nil, &registry.Refusal{Reason: registry.ReasonInvalid, Message: err.Error()}
	}
	return node, networks, nil
}

var versionPattern = regexp.MustCompile(`^[-+._0-9A-Za-z]{0,80}$`)

func decodeProfile(in *pb.Profile) (registry.Profile, error) {
	p := registry.Profile{Version: in.GetVersion(), Labels: in.GetLabels(), Relay: in.GetRelay(), Windows: in.GetWindows()}
	if !versionPattern.MatchString(p.Version) {
		return p, fmt.Errorf("%.80q is not a version", p.Version)
	}
	return p, p.Labels.Check()
}

// member authenticates a caller by its certificate.
func (s *Server) member(caller control.Caller) (registry.Node, error) {
	node, err := s.registry.Member(caller.Key)
	if refusal, ok := errors.AsType[*registry.Refusal](err); ok && refusal.Reason == registry.ReasonUnauthenticated && s.hub.isCutOff() {
		return node, errors.New("this server is cut off from its store, and has not heard of this node")
	}
	if err != nil {
		return node, err
	}
	if pki.Verify(caller.Certificate, s.registry.CA().Certificate, pki.RoleNode, time.Now()) != nil {
		return node, &registry.Refusal{Reason: registry.ReasonUnauthenticated, Message: "the node's certificate needs renewing"}
	}
	return node, nil
}

func toStatus(err error) error {
	var refusal *registry.Refusal
	if !errors.As(err, &refusal) {
		return status.Error(codes.Unavailable, err.Error())
	}
	return status.Error(map[registry.Reason]codes.Code{
		registry.ReasonInvalid:         codes.InvalidArgument,
		registry.ReasonUnauthenticated: codes.Unauthenticated,
		registry.ReasonNotYet:          codes.Unavailable,
		registry.ReasonBanned:          codes.PermissionDenied,
	}[refusal.Reason], refusal.Message)
}
