package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"reflect"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/twillnet/twill/internal/model"
)

// outputFlag knows what its command prints as JSON, whose fields every later release must keep.
type outputFlag struct {
	pflag.Value
	result reflect.Type
}

// reporting makes cmd fetch a result, and print it as text or, with -o json, as it is.
func reporting[T any](cmd *cobra.Command, fetch func(ctx context.Context, args []string) (T, error), text func(*printer, T)) *cobra.Command {
	format := "text"
	cmd.Flags().VarP(outputFlag{single(&format, "format", parseFormat), reflect.TypeFor[T]()}, "output", "o", "text or json")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		result, err := fetch(cmd.Context(), args)
		if err != nil {
			return err
		}
		// Warnings and failures come from text, so it runs for JSON too.
		out := cmd.OutOrStdout()
		if format == "json" {
			encoder := json.NewEncoder(out)
			encoder.SetIndent("", "  ")
			err, out = encoder.Encode(result), io.Discard
		}
		p := &printer{out: tabwriter.NewWriter(out, 0, 0, 2, ' ', 0), warnings: cmd.ErrOrStderr()}
		text(p, result)
		return errors.Join(err, p.out.Flush(), p.failure)
	}
	return cmd
}

func parseFormat(text string) (string, error) {
	if text = strings.ToLower(text); text != "text" && text != "json" {
		return "", errors.New("not an output format: use text or json")
	}
	return text, nil
}

// printer writes aligned text. A line with no cells ends a table.
type printer struct {
	out      *tabwriter.Writer
	warnings io.Writer
	// failure makes the command exit non-zero after it has printed.
	failure error
}

// line and row leave no control character in the text that they are given, as it may come from other machines.
func (p *printer) line(format string, args ...any) {
	for i, arg := range args {
		if reflect.ValueOf(arg).Kind() == reflect.String {
			args[i] = model.Printable(fmt.Sprint(arg))
		}
	}
	_, _ = fmt.Fprintf(p.out, format+"\n", args...)
}

// row writes a line of a table, with a dash for each empty cell.
func (p *printer) row(cells ...string) {
	for i := range cells {
		cells[i] = cmp.Or(model.Printable(cells[i]), "-")
	}
	_, _ = fmt.Fprintln(p.out, strings.Join(cells, "\t"))
}

func (p *printer) warn(format string, args ...any) {
	_ = p.out.Flush()
	_, _ = fmt.Fprintln(p.warnings, "warning:", model.Printable(fmt.Sprintf(format, args...)))
}

func joined[T fmt.Stringer](items []T) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = item.String()
	}
	return strings.Join(texts, ",")
}

func endpoint(addr netip.AddrPort) string {
	if !addr.Addr().IsValid() {
		return ""
	}
	return addr.String()
}

func delay(ms float64) string {
	if ms == 0 {
		return ""
	}
	return fmt.Sprintf("%.1fms", ms)
}

func timestamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }

func either(condition bool, yes, no string) string {
	if condition {
		return yes
	}
	return no
}
