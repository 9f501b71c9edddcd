package stagger

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"
)

func TestFirst(t *testing.T) {
	// Each letter is a way: one that works, one that refuses, or a silent one. They start 1 s apart, and have 2.5 s.
	for ways, want := range map[string]string{
		"":     "-1 [] after 0s",
		"ww":   "0 [] after 0s",
		"srw":  "2 [] after 2s",
		"rr":   "-1 [refused refused] after 1s",
		"rsrw": "-1 [refused context deadline exceeded refused <nil>] after 2.5s",
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), 2500*time.Millisecond)
			defer cancel()
			start := time.Now()
			winner, failures := First(ctx, len(ways), time.Second, func(ctx context.Context, way int) error {
				switch ways[way] {
				case 'r':
					return errors.New("refused")
				case 's':
					<-ctx.Done()
					return ctx.Err()
				}
				return nil
			})
			if got := fmt.Sprint(winner, failures, " after ", time.Since(start)); got != want {
				t.Errorf("%q: got %s, want %s", ways, got, want)
			}
		})
	}
}
