package frozen

import (
	"flag"
	"os"
	"slices"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "rewrite generated pages, and add today's names to the frozen lists")

// Names fails if today lacks a line of the list. Under -update it adds today's to the list, and still removes none.
func Names(t testing.TB, path string, today []string) {
	t.Helper()
	promised := strings.FieldsFunc(string(File(t, path, lines(today))), func(r rune) bool { return r == '\n' })
	for _, name := range promised {
		if !slices.Contains(today, name) {
			t.Errorf("%q is gone or has changed, which breaks its users: keep it or, if no release has had it, take it out of %s", name, path)
		}
	}
	if *update {
		if err := write(path, lines(slices.Concat(promised, today))); err != nil {
			t.Fatal(err)
		}
	}
}

func lines(names []string) []byte {
	return []byte(strings.Join(slices.Compact(slices.Sorted(slices.Values(names))), "\n") + "\n")
}

// Generated fails unless a file has the content. Under -update, which is what command runs, it writes the file.
func Generated(t testing.TB, path, content, command string) {
	t.Helper()
	if *update {
		if err := write(path, []byte(content)); err != nil {
			t.Fatal(err)
		}
	}
	if have, err := os.ReadFile(path); err != nil || string(have) != content {
		t.Errorf("%s is stale: run '%s'", path, command)
	}
}
