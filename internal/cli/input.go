package cli

import (
	"context"
	"io"

	"github.com/twillnet/twill/internal/config"
	"github.com/twillnet/twill/internal/model"
)

// An input is a file that the user has named, where "-" stands for standard input.
type input string

func (in input) String() string {
	return either(in == "-", "standard input", model.OneLine(string(in)))
}

// read gives up when ctx ends, though a read from a terminal or a pipe cannot itself be interrupted.
func (in input) read(ctx context.Context, stdin io.Reader, limit int64) (string, error) {
	var text string
	done := make(chan error, 1)
	go func() {
		var err error
		if in == "-" {
			text, err = config.ReadInput(stdin, limit)
		} else {
			text, err = config.ReadText(string(in), limit)
		}
		done <- err
	}()
	select {
	case <-ctx.Done():
		return "", ctx.Err()
	case err := <-done:
		return text, err
	}
}
