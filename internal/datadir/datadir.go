// Package datadir owns the folder that holds all of one twill process's state.
package datadir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"

	"github.com/gofrs/flock"

	"github.com/twillnet/twill/internal/privilege"
)

// The files in which a server keeps its default tokens. Scripts rely on their names.
const (
	TokenFile       = "token"
	ServerTokenFile = "server-token"
)

// Dir is a data directory that this process has locked.
type Dir struct {
	Path string
	lock *flock.Flock
	// created are the folders that Open made, deepest first.
	created []string
}

// Open creates path if need be, and locks it.
func Open(path string) (*Dir, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	d := &Dir{Path: path, lock: flock.New(filepath.Join(path, "lock"))}
	for p := path; p != filepath.Dir(p); p = filepath.Dir(p) {
		if _, err := os.Stat(p); !errors.Is(err, fs.ErrNotExist) {
			break
		}
		d.created = append(d.created, p)
	}
	if err := Make(path); err != nil {
		return nil, err
	}
	locked, err := d.lock.TryLock()
	if err != nil {
		return nil, unusable(err)
	}
	if !locked {
		return nil, fmt.Errorf("another twill is running with the data directory %s: stop it first (a server includes its own agent)", path)
	}
	return d, nil
}

func unusable(err error) error {
	return fmt.Errorf("cannot use the data directory (%w): run twill as %s, or choose another with --data-dir", err, privilege.Holder)
}

// Close unlocks the directory. If nothing was stored, as after a refused start,
// it also takes away what Open made.
func (d *Dir) Close() error {
	if entries, err := os.ReadDir(d.Path); err == nil && len(entries) == 1 {
		return d.Vacate()
	}
	return d.lock.Close()
}

// Vacate is Close, but takes the lock's file away whatever else is there.
func (d *Dir) Vacate() error {
	if runtime.GOOS == "windows" {
		_ = d.lock.Close() // an open file cannot be removed, which also spares the next holder's
	}
	for _, p := range append([]string{d.lock.Path()}, d.created...) {
		_ = os.Remove(p)
	}
	return d.lock.Close()
}
