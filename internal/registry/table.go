package registry

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twillnet/twill/internal/statefile"
	"github.com/twillnet/twill/internal/store"
)

// Format is the version of every record in the store.
const Format = 1

type row[T any] struct {
	value   T
	version store.Version
	// stored is the record itself, in a table that amends.
	stored string
}

// table mirrors the records of one kind. Only the store's watch changes the
// mirror, so it never runs backwards; a write waits until it shows there.
type table[T any] struct {
	store store.Store
	// source is what the mirror follows: the store, or a copy of it.
	source store.Reader
	kind   store.Kind
	// only, unless empty, is the one record that is of this type.
	only string
	// amends says that a write changes a part of a record, and so keeps the fields that only a later
	// release knows. Other records are replaced whole, by a server that speaks for all of one.
	amends bool
	// onChange, if set, sees each change before any writer does. before or
	// after is nil for a record that is new or gone.
	onChange func(before, after *T)
	cursor   store.Cursor
	// failing is since when it has not followed the store, or nil.
	failing atomic.Pointer[time.Time]

	mu      sync.RWMutex
	rows    map[string]row[T]
	changed chan struct{}
}

func newTable[T any](s store.Store, kind store.Kind) *table[T] {
	return &table[T]{store: s, source: s, kind: kind, rows: map[string]row[T]{}, changed: make(chan struct{})}
}

// load makes the mirror equal to the store.
func (t *table[T]) load(ctx context.Context) error {
	records, cursor, err := t.source.List(ctx, t.kind)
	if err != nil {
		return err
	}
	gone := t.all()
	events := make([]store.Event, 0, len(records))
	for _, r := range records {
		delete(gone, r.Name)
		events = append(events, store.Event{Record: r})
	}
	for name := range gone {
		events = append(events, store.Event{Record: store.Record{Name: name}, Deleted: true})
	}
	t.cursor = cursor
	return t.apply(events)
}

func (t *table[T]) followCopy(source store.Reader) { t.source = source }

// isCurrent asks the store itself whether the mirror has all that it has.
func (t *table[T]) isCurrent(ctx context.Context) bool {
	records, _, err := t.store.List(ctx, t.kind)
	records = slices.DeleteFunc(records, func(r store.Record) bool { return t.only != "" && r.Name != t.only })
	rows := t.all()
	return err == nil && len(rows) == len(records) && !slices.ContainsFunc(records, func(r store.Record) bool { return rows[r.Name].version != r.Version })
}

// follow keeps the mirror current. It gives up only on a record that it cannot read.
func (t *table[T]) follow(ctx context.Context, failed func(error)) error {
	for {
		t.failing.Store(nil)
		err := t.source.Watch(ctx, t.kind, t.cursor, t.apply)
		for ; err != nil; err = t.load(ctx) {
			if errors.As(err, new(unreadableError)) {
				return err
			}
			if ctx.Err() == nil && !errors.Is(err, store.ErrStaleCursor) {
				t.failing.CompareAndSwap(nil, new(time.Now()))
				failed(err)
			}
			select {
			case <-ctx.Done():
				return nil
			case <-time.After(time.Second):
			}
		}
		if ctx.Err() != nil {
			return nil //nolint:nilerr // stopping is no failure
		}
	}
}

type unreadableError struct{ error }

func (e unreadableError) Unwrap() error { return e.error }

func (t *table[T]) apply(events []store.Event) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range events {
		if t.only != "" && e.Name != t.only {
			continue
		}
		var before, after *T
		if old, ok := t.rows[e.Name]; ok {
			before = &old.value
		}
		if e.Deleted {
			delete(t.rows, e.Name)
		} else {
			value, err := decode[T](e.Record)
			if err != nil {
				return unreadableError{err}
			}
			now := row[T]{value: value, version: e.Version}
			if t.amends {
				now.stored = string(e.Value)
			}
			t.rows[e.Name], after = now, &value
		}
		if t.onChange != nil {
			t.onChange(before, after)
		}
	}
	close(t.changed)
	t.changed = make(chan struct{})
	return nil
}

func decode[T any](r store.Record) (T, error) {
	return statefile.Decode[T](fmt.Sprintf("the stored record %s/%s", r.Kind, r.Name), r.Value, Format)
}

// encode keeps what this release does not know of old, which is empty for a record that is new or replaced whole.
func encode[T any](value T, old []byte) ([]byte, error) {
	if len(old) == 0 {
		return statefile.Encode(Format, value)
	}
	return statefile.Reencode(Format, value, old)
}

func (t *table[T]) get(name string) (row[T], bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	r, ok := t.rows[name]
	return r, ok
}

func (t *table[T]) all() map[string]row[T] {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return maps.Clone(t.rows)
}

func (t *table[T]) sorted(compare func(a, b T) int) (values []T) {
	for _, r := range t.all() {
		values = append(values, r.value)
	}
	slices.SortFunc(values, compare)
	return values
}

// find returns a record that passes a test, without the copy that all makes. The test must not call the table.
func (t *table[T]) find(passes func(*T) bool) (T, bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	var value T
	for _, r := range t.rows {
		if value = r.value; passes(&value) {
			return value, true
		}
	}
	return *new(T), false
}

func (t *table[T]) count() int {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return len(t.rows)
}

// put replaces a version of a record, or creates it for the empty version.
func (t *table[T]) put(ctx context.Context, name string, value T, replaces store.Version) error {
	old, _ := t.get(name) // if that is not the version, the store refuses the write
	data, err := encode(value, []byte(old.stored))
	if err != nil {
		return err
	}
	_, err = t.store.Put(ctx, store.Record{Kind: t.kind, Name: name, Value: data, Version: replaces})
	return t.settle(ctx, name, replaces, err)
}

func (t *table[T]) remove(ctx context.Context, name string, version store.Version) error {
	err := t.store.Delete(ctx, t.kind, name, version)
	if errors.Is(err, store.ErrNotFound) {
		err = nil
	}
	return t.settle(ctx, name, version, err)
}

// settle waits for the mirror to move past a version that this writer or a rival
// has replaced, and returns the write's result.
func (t *table[T]) settle(ctx context.Context, name string, replaced store.Version, result error) error {
	if result != nil && !errors.Is(result, store.ErrConflict) {
		return result
	}
	// A record that is created and deleted at once looks unchanged for ever.
	giveUp := time.After(5 * time.Second)
	for {
		t.mu.RLock()
		version, changed := t.rows[name].version, t.changed
		t.mu.RUnlock()
		if version != replaced {
			return result
		}
		select {
		case <-changed:
		case <-giveUp:
			return result
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// retry repeats a read-modify-write that lost to another server.
func retry(attempt func() error) error {
	const attempts = 100
	var err error
	for range attempts {
		if err = attempt(); !errors.Is(err, store.ErrConflict) {
			break
		}
	}
	return err
}
