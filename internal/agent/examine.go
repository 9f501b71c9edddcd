package agent

import (
	"context"
	"encoding/json"
	"errors"
	"sync"
	"time"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/checkup"
	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/model"
)

// This file gathers what a doctor needs of a running agent.

const (
	// trialTime is how long anything may stay silent. It spans two repeats of a TCP SYN, and a path's healing.
	trialTime = 4 * time.Second
	// examTime has room for large packets after that, and ends before admin.AnswerTime.
	examTime = 6500 * time.Millisecond
)

// takeCall answers a question that a server passes on.
func (a *Agent) takeCall(ctx context.Context, question []byte) ([]byte, error) {
	var q admin.Question
	if err := json.Unmarshal(question, &q); err != nil {
		return nil, err
	}
	answer, err := q.PutTo(ctx, a)
	if err != nil {
		return nil, err
	}
	return json.Marshal(answer)
}

// Examine tests the node with real packets. Those who ask meanwhile share the exam.
func (a *Agent) Examine(ctx context.Context) (diagnose.Exam, error) {
	done := a.examining.DoChan("", func() (any, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), examTime)
		defer cancel()
		return a.examine(ctx), nil
	})
	select {
	case result := <-done:
		return result.Val.(diagnose.Exam), nil
	case <-ctx.Done():
		return diagnose.Exam{}, ctx.Err()
	}
}

// examination is an exam under way.
type examination struct {
	*Agent
	// trials ends after trialTime.
	trials context.Context //nolint:containedctx // it lasts as long as the examination
	ranges model.Ranges
	self   model.Node
	// peers are those that are tested, in the order of exam.Peers.
	peers []model.Node
	// bound says of each server whether it hears the node's port.
	bound map[model.NodeName]serverPorts

	mu   sync.Mutex
	exam diagnose.Exam
}

func (x *examination) miss(check, why string) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.exam.Gaps = append(x.exam.Gaps, diagnose.Gap{Check: check, Why: why})
}

func (a *Agent) examine(ctx context.Context) diagnose.Exam {
	trials, cancel := context.WithTimeout(ctx, trialTime)
	defer cancel()
	x := &examination{Agent: a, trials: trials, exam: diagnose.Exam{Node: a.Name(), Agent: diagnose.AgentRunning, Windows: a.isWindows, Port: a.config.Port}}
	switch err := a.ask(trials, x.begin); {
	case errors.Is(err, errNotRunning):
		x.exam.Agent = diagnose.AgentJoining
	case err != nil: // begin may yet run, so x is left to it
		return diagnose.Exam{Node: a.Name(), Agent: diagnose.AgentHung, Gaps: []diagnose.Gap{{Check: "everything", Why: err.Error()}}}
	}
	x.exam.PodRanges, x.exam.ServiceRanges = x.ranges.Pods, x.ranges.Services

	var testing sync.WaitGroup
	var servers []diagnose.ServerTrial
	var stun map[model.NodeName]diagnose.UDPTrial
	hostSeen := make(chan struct{})
	testing.Go(func() {
		defer close(hostSeen)
		cni := checkup.CNI{ConfDir: a.config.CNI.ConfDir, BinDir: a.config.CNI.BinDir, Installed: a.state.ready.Load(), Migration: a.migration()}
		host, gaps := checkup.Host(trials, a.config.Overrides, cni)
		x.exam.Host = host
		for _, g := range gaps {
			x.miss(g.Check, g.Why)
		}
	})
	testing.Go(func() { a.balancer.Recheck(trials) })
	if a.member.adopted.Load() {
		testing.Go(func() { servers = tryServers(trials, a.member.servers) })
		ports := x.bound
		testing.Go(func() { stun = trySTUN(trials, ports) })
	}
	if x.self.ID == 0 {
		x.miss("paths, pods, Services and DNS", "the node has no view of its cluster")
	} else {
		settled := make(chan struct{})
		testing.Go(func() { defer close(settled); x.watchPaths(ctx) })
		a.host.testTraffic(ctx, x, hostSeen, settled)
	}
	testing.Wait()

	for i, s := range servers {
		if trial, tried := stun[s.Name]; tried && s.Reach == diagnose.ReachOpen && s.Name != a.Name() {
			trial.FromNodePort = x.bound[s.Name].hears
			servers[i].UDP = &trial
		}
	}
	x.exam.Servers = servers
	x.takeProblems()
	return x.exam
}

// begin runs on the loop's goroutine.
func (x *examination) begin(l *loop) {
	x.ranges, x.self = l.view.Ranges, l.view.Nodes[l.self]
	l.machine.Recheck(time.Now())
	x.bound = l.serverPorts()
	if x.self.ID != 0 {
		x.choosePeers(l)
	}
}

// codeOf has the problems that an exam does not look for by itself.
var codeOf = map[problem]diagnose.Code{
	problemServer: diagnose.NoSession, problemHost: diagnose.HostSetupFailed, problemEngine: diagnose.HostSetupFailed,
	problemOverride: diagnose.OverrideUnmatched, problemCarrier: diagnose.NoCarrier, problemGuard: diagnose.PolicyFailing,
	problemPods: diagnose.PodsCannotStart, problemFlannelLeases: diagnose.PodsCannotStart, problemStage: diagnose.HostSetupFailed, problemFlannel: diagnose.HostSetupFailed, problemStrays: diagnose.StrayPods,
	problemExclusion: diagnose.SettingIgnored, problemAdvertised: diagnose.SettingIgnored, problemMTU: diagnose.SettingIgnored, problemSettings: diagnose.SettingIgnored,
	problemDisk: diagnose.DiskFailing, problemServerList: diagnose.DiskFailing, problemEnv: diagnose.DiskFailing, problemGuardDisk: diagnose.DiskFailing,
}

func (x *examination) takeProblems() {
	add := func(code diagnose.Code, text string) {
		x.exam.Problems = append(x.exam.Problems, diagnose.Problem{Code: code, Text: text})
	}
	for which, text := range x.problems.all() {
		if code, isCoded := codeOf[problem(which)]; isCoded && text != "" {
			add(code, text)
		}
	}
	if l := x.loop.Load(); l != nil {
		if err := l.uplinks.problem(); err != nil {
			add(diagnose.StoreFailing, err.Error())
		}
	}
	if fight := x.state.mended.fight(); fight != "" {
		add(diagnose.HostContested, fight)
	}
	ports, problems := x.balancer.Status()
	for _, text := range problems {
		add(diagnose.BalancerFailing, text)
	}
	for _, port := range ports {
		for _, b := range port.Backends {
			switch {
			case b.State == "unchecked":
				x.miss("the API server at "+b.Address, b.Why)
			case b.State != "ready" && !b.Former:
				x.exam.APIServers = append(x.exam.APIServers, diagnose.APIServer{Address: b.Address, State: b.State, Why: b.Why})
			}
		}
	}
}
