package agent

import (
	"sync"
	"time"
)

// problem names a part of the agent that can fail and recover.
type problem int

const (
	problemServer problem = iota
	problemHost
	problemEngine
	problemOverlap
	problemOverride
	problemExclusion
	problemAdvertised
	problemMTU
	problemPods
	problemStrays
	problemCNI
	problemDisk
	problemServerList
	problemEnv
	problemSettings
	problemCarrier
	problemGuard
	problemGuardDisk
	problemStage
	problemFlannel
	problemFlannelLeases
	problemCount
)

// problems holds what is wrong at the moment, for status.
type problems struct {
	mu     sync.Mutex
	errors [problemCount]string
	logged [problemCount]time.Time
}

// reporter returns a function that records a part's latest result. A lasting
// failure is logged once a minute, however often it is retried.
func (a *Agent) reporter(which problem, message string) func(error) {
	return func(err error) {
		p := &a.problems
		p.mu.Lock()
		defer p.mu.Unlock()
		if err == nil {
			p.errors[which], p.logged[which] = "", time.Time{}
			return
		}
		p.errors[which] = message + ": " + err.Error()
		if time.Since(p.logged[which]) > time.Minute {
			p.logged[which] = time.Now()
			a.log.Warn(message, "error", err)
		}
	}
}

// reportOnce is for a problem that is not retried, and so is logged only when it is news.
func (a *Agent) reportOnce(which problem, message string, err error) {
	p := &a.problems
	p.mu.Lock()
	defer p.mu.Unlock()
	before := p.errors[which]
	if p.errors[which] = ""; err != nil {
		p.errors[which] = message + ": " + err.Error()
	}
	if err != nil && before == "" {
		a.log.Warn(message, "error", err)
	}
}

func (p *problems) all() [problemCount]string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.errors
}

func (p *problems) list() (list []string) {
	for _, text := range p.all() {
		if text != "" {
			list = append(list, text)
		}
	}
	return list
}
