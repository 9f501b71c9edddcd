package cli

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
)

// interruptedInput is a terminal at which nothing is typed but Ctrl+C.
type interruptedInput struct {
	interrupt func()
	closed    <-chan struct{}
}

func (in interruptedInput) Read([]byte) (int, error) {
	in.interrupt()
	<-in.closed
	return 0, io.EOF
}

func TestAnInterruptEndsTheWaitForInput(t *testing.T) {
	for _, line := range []string{"apply -f -", "map --from - -", "doctor --nodes -"} {
		ctx, interrupt := context.WithCancel(t.Context())
		root := newRoot([]string{"TWILL_DATA_DIR=" + t.TempDir()})
		root.SetIn(interruptedInput{interrupt, t.Context().Done()})
		root.SetArgs(strings.Fields(line))
		if err := root.ExecuteContext(ctx); !errors.Is(err, context.Canceled) {
			t.Errorf("%s: got %v", line, err)
		}
	}
}
