package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/twillnet/twill/internal/diagnose"
)

// errFaults sets the exit status. The report has said all that there is to say.
var errFaults = errors.New("faults were found")

func printReport(p *printer, r diagnose.Report) {
	for _, f := range r.Findings {
		p.line("FAULT %s: %s", f.Code, f.Summary)
		for _, line := range f.Evidence {
			p.line("  - %s", line)
		}
		p.line("  Cure: %s", f.Cure)
		for _, s := range f.Symptoms {
			p.line("  Symptom %s: %s", s.Code, s.Summary)
		}
		p.line("")
	}
	for _, u := range r.Unknown {
		where := diagnose.NameSome(u.Nodes)
		p.line("UNKNOWN %s%s: %s", u.Check, either(where != "", " on "+where, ""), u.Why)
	}
	if len(r.Unknown) > 0 {
		p.line("")
	}
	tested, paths := 0, 0
	for _, n := range r.Nodes {
		if paths += len(n.Paths); n.Tested {
			tested++
		}
	}
	p.line("%s found, %s unknown; %s%s examined.", counted(len(r.Findings), "fault"), counted(len(r.Unknown), "check"),
		counted(tested, "node"), either(paths > 0, " and "+counted(paths, "path"), ""))
	if len(r.Findings) > 0 {
		p.failure = errFaults
	}
}

func counted(n int, noun string) string {
	return fmt.Sprintf("%d %s%s", n, noun, either(n == 1, "", "s"))
}

// showProgress says on standard error what is going on, until stop is called. A script that asks for JSON hears nothing.
func showProgress(cmd *cobra.Command, what string) (stop func()) {
	out := cmd.ErrOrStderr()
	if file, isFile := out.(*os.File); !isFile || !term.IsTerminal(int(file.Fd())) {
		if format := cmd.Flags().Lookup("output"); format == nil || cmp.Or(format.Value.String(), "text") == "text" {
			_, _ = fmt.Fprintf(out, "%s...\n", what)
		}
		return func() {}
	}
	done := make(chan struct{})
	var showing sync.WaitGroup
	showing.Go(func() {
		for start := time.Now(); ; {
			width, _ := fmt.Fprintf(out, "\r%s... %.1f s", what, time.Since(start).Seconds())
			select {
			case <-done:
				_, _ = fmt.Fprintf(out, "\r%*s\r", width, "")
				return
			case <-time.After(100 * time.Millisecond):
			}
		}
	})
	return func() { close(done); showing.Wait() }
}
