package agent

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/statefile"
	"github.com/twillnet/twill/internal/traverse"
	"github.com/twillnet/twill/internal/wake"
)

const savedFormat = 1

// savedState lets an agent restart while no server is reachable.
type savedState struct {
	View  model.View                       `json:"view"`
	Peers map[model.NodeID]traverse.Memory `json:"peers"`
}

func savedPath(dir string) string { return filepath.Join(dir, "view.json") }

// loadSaved does without a damaged file, since a server has all of it.
func loadSaved(dir string, log *slog.Logger) (savedState, error) {
	saved, err := statefile.Load[savedState](savedPath(dir), savedFormat)
	if errors.As(err, new(*statefile.NewerError)) {
		return saved, err
	}
	if err != nil {
		if !errors.Is(err, fs.ErrNotExist) {
			log.Warn("the saved view is unreadable, so pods wait for a server", "file", savedPath(dir))
		}
		return savedState{}, nil
	}
	return saved, nil
}

func forgetSaved(dir string) error {
	if err := os.Remove(savedPath(dir)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// saver writes the state in the background, so that a slow disk delays no probe.
type saver struct {
	dir    string
	report func(error)
	next   latest[savedState]

	// revision is that of the node's own blocks on the disk. saved is told when it changes.
	self     model.NodeID
	revision atomic.Uint64
	saved    chan<- struct{}
}

func (s *saver) run(ctx context.Context) error {
	// The loop closes the channel after its last word, when ctx has ended.
	for state := range s.next {
		err := statefile.Save(savedPath(s.dir), savedFormat, state)
		if revision := uint64(state.View.Nodes[s.self].Revision); err == nil && s.revision.Swap(revision) != revision {
			wake.Nudge(s.saved)
		}
		s.report(err)
		select {
		case <-ctx.Done():
		case <-time.After(200 * time.Millisecond): // spares the disk in a burst of changes
		}
	}
	return nil
}
