package agent

import (
	"context"
	"math/rand/v2"
	"time"
)

// backoff spaces out attempts to reach a server. The jitter keeps a whole cluster
// from arriving at once when a server returns.
type backoff struct{ next time.Duration }

func newBackoff() *backoff { return &backoff{next: 20 * time.Millisecond} }

// sleep ends early when hurry receives.
func (b *backoff) sleep(ctx context.Context, hurry <-chan struct{}) {
	select {
	case <-ctx.Done():
	case <-hurry:
	case <-time.After(b.next/2 + rand.N(b.next/2)):
	}
	b.next = min(2*b.next, 3*time.Second)
}

// repeat runs connect until ctx ends or fatal says so. The waits start afresh after
// a connection that has lasted.
func repeat(ctx context.Context, hurry <-chan struct{}, connect func() (fatal error)) error {
	for wait := newBackoff(); ctx.Err() == nil; wait.sleep(ctx, hurry) {
		start := time.Now()
		if err := connect(); err != nil {
			return err
		}
		if time.Since(start) > 2*time.Second {
			wait = newBackoff()
		}
	}
	return nil
}
