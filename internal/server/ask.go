package server

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/api/v1alpha1"
	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/registry"
)

// This file puts an operator's questions to agents.

// An exam is of a few dozen peers, while a status lists them all.
const (
	maxExam   = 128 << 10
	maxStatus = 16 << 20
)

var errNoSession = errors.New("it has no session with this server")

// Ask has one node answer, or all of them test themselves.
func (s *Server) Ask(ctx context.Context, q admin.Question) (admin.Answer, error) {
	if err := s.Obstacle(); err != nil {
		return admin.Answer{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, admin.AnswerTime)
	defer cancel()
	nodes := s.registry.Nodes()
	if q.Topic == admin.AboutCluster {
		return s.examine(ctx, q, nodes), nil
	}
	name := cmp.Or(q.Node, s.config.OwnNode)
	i := slices.IndexFunc(nodes, func(n registry.Node) bool { return n.Name == name })
	switch {
	case name == "":
		return admin.Answer{}, errors.New("this server runs no agent: name a node with --node")
	case i < 0 && slices.ContainsFunc(s.strangers(nil), func(n diagnose.Stranger) bool { return n.Name == name }):
		return admin.Answer{}, fmt.Errorf("the Node %s has not joined twill: see 'twill doctor --cluster', or run 'twill doctor' on it", name)
	case i < 0:
		return admin.Answer{}, fmt.Errorf("there is no node %.80s: 'twill get nodes' or 'kubectl get twillnodes' lists them", name)
	case q.Topic == admin.AboutHealth:
		return s.examine(ctx, q, nodes[i:i+1]), nil
	}
	answer, err := s.call(ctx, nodes[i].ID(), q, maxStatus)
	if err == nil && (q.Topic == admin.AboutStatus && answer.Status == nil || q.Topic == admin.AboutPing && answer.Ping == nil) {
		err = errors.New("its answer is empty")
	}
	if errors.Is(err, errNoSession) {
		err = fmt.Errorf("%w: run 'twill doctor' on it", err)
	}
	if err != nil {
		return admin.Answer{}, fmt.Errorf("%s: %w", name, err)
	}
	return admin.Answer{Status: answer.Status, Ping: answer.Ping}, nil
}

func (s *Server) call(ctx context.Context, id model.NodeID, q admin.Question, limit int) (answer admin.Answer, _ error) {
	state := s.hub.state(id)
	if !state.connected {
		return answer, errNoSession
	}
	if state.calls == nil {
		return answer, errors.New("its twill is too old to take questions: upgrade it")
	}
	question, err := json.Marshal(q)
	if err != nil {
		return answer, err
	}
	text, err := state.calls.Call(ctx, question, limit)
	if errors.Is(err, context.DeadlineExceeded) {
		return answer, errors.New("it has not answered in time")
	}
	if err == nil {
		err = json.Unmarshal(text, &answer)
	}
	return answer, err
}

func (s *Server) examine(ctx context.Context, q admin.Question, nodes []registry.Node) admin.Answer {
	var mu sync.Mutex
	var exams []diagnose.Exam
	silence := map[model.NodeName]string{}
	members := map[model.NodeName]bool{}
	for _, n := range s.registry.Nodes() {
		members[n.Name] = true
	}
	var asking sync.WaitGroup
	for _, n := range nodes {
		asking.Go(func() {
			answer, err := s.call(ctx, n.ID(), admin.Question{Topic: admin.AboutHealth}, maxExam)
			if err == nil && (len(answer.Exams) != 1 || !answer.Exams[0].Confine(n.Name, func(name model.NodeName) bool { return members[name] })) {
				err = errors.New("its answer is empty")
			}
			mu.Lock()
			defer mu.Unlock()
			if silence[n.Name] = ""; err != nil {
				silence[n.Name] = err.Error()
				return
			}
			exams = append(exams, answer.Exams[0])
		})
	}
	asking.Wait()

	cluster := s.Overview()
	if q.Topic == admin.AboutCluster {
		cluster.Strangers = s.strangers(members)
	} else {
		cluster.Members = slices.DeleteFunc(cluster.Members, func(m diagnose.Member) bool { return m.Name != nodes[0].Name })
	}
	for i := range cluster.Members {
		m := &cluster.Members[i]
		m.Silence, m.Asked = silence[m.Name]
	}
	return q.Judged(cluster, exams)
}

// strangers goes by the Nodes' conditions, since another server may know better why one has not joined.
func (s *Server) strangers(members map[model.NodeName]bool) (strangers []diagnose.Stranger) {
	if s.follower == nil {
		return nil
	}
	nodes, _ := s.follower.nodes() // none while the cluster is not there
	for _, name := range slices.Sorted(maps.Keys(nodes)) {
		switch condition := nodes[name].Network; {
		case members[name]:
		case condition.Reason == reasonNotJoined:
			strangers = append(strangers, diagnose.Stranger{Name: name, Why: condition.Message})
		default:
			strangers = append(strangers, diagnose.Stranger{Name: name})
		}
	}
	return strangers
}

// Overview returns what this server knows without asking anyone.
func (s *Server) Overview() diagnose.Cluster {
	cluster := diagnose.Cluster{Server: s.name}
	for _, text := range s.Problems() {
		cluster.Problems = append(cluster.Problems, diagnose.Problem{Code: diagnose.StoreFailing, Text: text})
	}
	if s.Obstacle() != nil {
		return cluster
	}
	cluster.FullRanges = fullRanges(s.registry.ClusterCIDRs())
	servers := s.registry.Servers()
	for _, n := range s.registry.Nodes() {
		state := s.hub.state(n.ID())
		cluster.Members = append(cluster.Members, diagnose.Member{
			Node: diagnose.Node{
				Name: n.Name, Endpoint: state.presence.Endpoint(), NAT: state.presence.NAT, Windows: n.Profile.Windows, Zone: n.Labels()["topology.kubernetes.io/zone"],
				Server: slices.ContainsFunc(servers, func(server registry.Server) bool { return server.Name == n.Name }),
			},
			Connected: state.connected, Away: time.Since(state.left), InternalIPs: n.Kube.NodeIPs,
			Takeovers: len(slices.DeleteFunc(state.replaced, func(t time.Time) bool { return time.Since(t) > time.Minute })),
		})
	}
	return cluster
}

// fullRanges is empty while a new node could get a block somewhere.
func fullRanges(ranges []v1alpha1.ClusterCIDR) (full []string) {
	for _, r := range ranges {
		switch r.Status.State {
		case v1alpha1.StateFull:
			full = append(full, r.Metadata.Name)
		case v1alpha1.StateTerminating, v1alpha1.StateRefused:
		default:
			return nil
		}
	}
	return full
}
