package agent

import (
	"fmt"
	"log/slog"
	"maps"
	"sync"
	"time"
)

// repairLogInterval keeps a fight with other software from filling the log.
const repairLogInterval = 10 * time.Second

// repairLog counts repairs by kind.
type repairLog struct {
	mu     sync.Mutex
	counts map[string]int
	logged map[string]time.Time
	// bouts are the latest repairs that came at least boutGap after the one before.
	bouts []bout
}

type bout struct {
	at   time.Time
	kind string
}

// A fight is fightBouts within a minute. One reload of a firewall or a network manager makes fewer.
const (
	boutGap    = 500 * time.Millisecond
	fightBouts = 5
)

func (r *repairLog) note(log *slog.Logger, kind string, attrs ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.counts == nil {
		r.counts, r.logged = map[string]int{}, map[string]time.Time{}
	}
	r.counts[kind]++
	if n := len(r.bouts); n == 0 || time.Since(r.bouts[n-1].at) >= boutGap {
		r.bouts = append(r.bouts[max(0, n+1-fightBouts):], bout{time.Now(), kind})
	}
	if time.Since(r.logged[kind]) >= repairLogInterval {
		r.logged[kind] = time.Now()
		log.With("kind", kind, "total", r.counts[kind]).Warn("repaired what other software changed", attrs...)
	}
}

func (r *repairLog) totals() map[string]int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return maps.Clone(r.counts)
}

// fight describes one that is going on, or is empty.
func (r *repairLog) fight() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.bouts) < fightBouts || time.Since(r.bouts[0].at) > time.Minute {
		return ""
	}
	return fmt.Sprintf("twill has made %d repairs in %v, the last of the kind %q; its log says to what",
		fightBouts, time.Since(r.bouts[0].at).Round(time.Second), r.bouts[fightBouts-1].kind)
}
