package frozen

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
)

// recorder takes the failures that are expected.
type recorder struct {
	testing.TB
	failures string
}

func (r *recorder) Errorf(format string, args ...any) { r.failures += fmt.Sprintf(format, args...) }

func TestOnlyAdditionsPass(t *testing.T) {
	type object = map[string]any
	dir := t.TempDir()
	state, list := filepath.Join(dir, "state.json"), filepath.Join(dir, "names.txt")
	type first struct{ A, B int }
	type grown struct{ A, B, C int }
	type shrunk struct{ A int }
	for i, step := range []struct {
		check func(testing.TB)
		want  string
	}{
		{func(t testing.TB) { State(t, state, 1, first{1, 2}) }, "has been written"},
		{func(t testing.TB) { State(t, state, 1, grown{1, 2, 0}) }, ""},
		{func(t testing.TB) { State(t, state, 1, shrunk{1}) }, ".data.B was 2"},
		{func(t testing.TB) { State(t, state, 1, first{2, 1}) }, "is read as"},
		{func(t testing.TB) { State(t, state, 2, first{1, 2}) }, ".version was 1"},
		{func(t testing.TB) { JSON(t, state, object{}) }, "would misread"},
		{func(t testing.TB) { Names(t, list, []string{"a", "b c"}) }, "has been written"},
		{func(t testing.TB) { Names(t, list, []string{"b c", "a", "d"}) }, ""},
		{func(t testing.TB) { Names(t, list, []string{"a", "b"}) }, `"b c" is gone`},
		{func(t testing.TB) { Generated(t, list, "a\n", "make it") }, "run 'make it'"},
	} {
		r := &recorder{TB: t}
		if step.check(r); !strings.Contains(r.failures, step.want) || step.want == "" && r.failures != "" {
			t.Errorf("step %d failed with %q, want %q", i, r.failures, step.want)
		}
	}
}
