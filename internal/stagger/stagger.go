// Package stagger tries several ways to one end, as Happy Eyeballs does, so that a silent one holds up no other.
package stagger

import (
	"context"
	"time"

	"github.com/twillnet/twill/internal/wake"
)

// First starts try for each of so many ways, in order and lead apart, and returns the first that succeeds.
// It cancels the others, and does not wait for them.
//
// If none does, it returns -1 and the error of each. That is nil for one whose turn came after ctx
// had ended, which the first's never does.
func First(ctx context.Context, ways int, lead time.Duration, try func(ctx context.Context, way int) error) (winner int, failures []error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	errs, won := make([]error, ways), make(chan int, ways)
	for way := range ways {
		go func() {
			if wake.Sleep(ctx, time.Duration(way)*lead, nil); way > 0 && ctx.Err() != nil {
				won <- -1
			} else if errs[way] = try(ctx, way); errs[way] != nil {
				won <- -1
			} else {
				won <- way
			}
		}()
	}
	for range ways {
		if winner = <-won; winner >= 0 {
			return winner, nil
		}
	}
	return -1, errs
}
