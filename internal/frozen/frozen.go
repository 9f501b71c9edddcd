// Package frozen lets tests hold today's code to what earlier releases stored, sent and offered.
//
// A fixture is written once, by the first run of its test, and never changed. A new field gets a
// fixture of its own. Any key or token in one was made for the tests alone.
package frozen

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"testing"
	"time"

	"github.com/twillnet/twill/internal/statefile"
)

// Time is a moment that comes back from JSON as it went in.
var Time = time.Date(2026, time.January, 2, 3, 4, 5, 6, time.UTC)

// File returns a fixture. If there is none yet, it makes one of what today's code has written, and fails the test.
func File(t testing.TB, path string, today []byte) []byte {
	t.Helper()
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		t.Errorf("%s was missing, and has been written: commit it if it is new, and restore it if not", path)
		content, err = today, write(path, today)
	}
	if err != nil {
		t.Fatal(err)
	}
	return content
}

func write(path string, content []byte) error {
	return errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, content, 0o644))
}

// JSON checks both directions: that the fixture is read as value, and that value is written with all that the fixture has.
func JSON[T any](t testing.TB, path string, value T) {
	t.Helper()
	today, err := json.Marshal(value)
	if err != nil {
		t.Fatal(err)
	}
	compare(t, path, value, today, func(content []byte) (read T, err error) {
		err = json.Unmarshal(content, &read)
		return read, err
	})
}

// State is JSON for a file or record that package statefile writes. format is today's.
func State[T any](t testing.TB, path string, format int, value T) {
	t.Helper()
	today, err := statefile.Encode(format, value)
	if err != nil {
		t.Fatal(err)
	}
	compare(t, path, value, today, func(content []byte) (T, error) { return statefile.Decode[T](path, content, format) })
}

func compare[T any](t testing.TB, path string, value T, today []byte, decode func([]byte) (T, error)) {
	t.Helper()
	content := File(t, path, append(today, '\n'))
	if read, err := decode(content); err != nil || !reflect.DeepEqual(read, value) {
		t.Errorf("%s is read as\n%+v (%v), and means\n%+v", path, read, err, value)
	}
	if err := Covers(today, content); err != nil {
		t.Errorf("the release that wrote %s would misread today's: %v", path, err)
	}
}

// Covers returns nil if the JSON of today has all that the earlier has. Its objects may have more.
func Covers(today, earlier []byte) error {
	var trees [2]any
	for i, text := range [][]byte{today, earlier} {
		decoder := json.NewDecoder(bytes.NewReader(text))
		decoder.UseNumber()
		if err := decoder.Decode(&trees[i]); err != nil {
			return err
		}
	}
	return covers("", trees[0], trees[1])
}

func covers(at string, today, earlier any) error {
	var errs []error
	switch earlier := earlier.(type) {
	case map[string]any:
		if today, ok := today.(map[string]any); ok {
			for key, value := range earlier {
				errs = append(errs, covers(at+"."+key, today[key], value))
			}
			return errors.Join(errs...)
		}
	case []any:
		if today, ok := today.([]any); ok && len(today) == len(earlier) {
			for i, value := range earlier {
				errs = append(errs, covers(fmt.Sprintf("%s[%d]", at, i), today[i], value))
			}
			return errors.Join(errs...)
		}
	default:
		if today == earlier {
			return nil
		}
	}
	return fmt.Errorf("%s was %v, and is %v", at, earlier, today)
}
