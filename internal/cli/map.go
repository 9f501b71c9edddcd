package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/netmap"
	"github.com/twillnet/twill/internal/statefile"
)

const (
	defaultMapFile = "twill-map.html"
	// maxReportSize is twice what 500 nodes take when each has a path to every other.
	maxReportSize = 128 << 20
	saveAReport   = "save one with 'twill doctor --cluster -o json'"
)

type mapper struct {
	*target
	from string
}

func newMapCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use: "map [FILE]", Short: "Test the cluster, and draw its sites, paths and faults as one HTML page", Args: takes(0, 1),
		Long: `Test the cluster, and draw its sites, paths and faults as one HTML page.

The page goes to FILE, by default ` + defaultMapFile + `. It goes to standard output if FILE is -,
or if there is no FILE and standard output is not a terminal. Faults do not change the exit status.
With --node, only that node is tested, and the page has only its paths.`,
		Example: "  twill map\n  ssh server sudo twill map > map.html\n  twill map --from report.json",
	}
	m := &mapper{target: addTargetFlags(cmd, g)}
	cmd.Flags().Var(single(&m.from, "file", parsePath), "from", "draw what 'twill doctor --cluster -o json' saved, and test nothing; - for standard input")
	cmd.RunE = m.run
	return cmd
}

func (m *mapper) run(cmd *cobra.Command, args []string) error {
	if m.node != "" && m.from != "" {
		return errors.New("--node tests a node, and --from tests nothing: use one")
	}
	file := "-"
	if len(args) > 0 {
		file = args[0]
	} else if out, isFile := cmd.OutOrStdout().(*os.File); isFile && term.IsTerminal(int(out.Fd())) {
		file = defaultMapFile
	}
	if err := m.checkDestination(file); err != nil {
		return err
	}
	report, made, err := m.report(cmd)
	if err != nil {
		return err
	}
	var page bytes.Buffer
	if err := netmap.Write(&page, report, made); err != nil {
		return err
	}
	if file == "-" {
		file = "standard output"
		_, err = cmd.OutOrStdout().Write(page.Bytes())
	} else {
		err = savePage(file, page.Bytes())
	}
	if err != nil {
		return err
	}
	cmd.PrintErrf("Wrote the map to %s.\n", file)
	return nil
}

// checkDestination catches a report that was named where the page belongs, before it is overwritten.
func (m *mapper) checkDestination(file string) error {
	if file == "-" {
		return nil
	}
	to, _ := os.Stat(file)
	from, _ := os.Stat(m.from)
	switch {
	case file == "" || to != nil && to.IsDir():
		return fmt.Errorf("%q is not a file's name: write one such as %s", file, filepath.Join(file, defaultMapFile))
	case strings.EqualFold(filepath.Ext(file), ".json") || os.SameFile(to, from):
		return fmt.Errorf("the page would be written to %s: to draw a saved report, write 'twill map --from REPORT %s'", file, defaultMapFile)
	}
	return nil
}

// report also returns when the report was made, for which a file has only its own date.
func (m *mapper) report(cmd *cobra.Command) (diagnose.Report, time.Time, error) {
	if m.from == "" {
		d := doctor{target: m.target, cmd: cmd, cluster: m.node == ""}
		report, err := d.examine(cmd.Context())
		return report, time.Now(), err
	}
	made := time.Now()
	if info, err := os.Stat(m.from); err == nil && m.from != "-" && info.Mode().IsRegular() {
		made = info.ModTime()
	}
	text, err := input(m.from).read(cmd.Context(), cmd.InOrStdin(), maxReportSize)
	if err != nil {
		return diagnose.Report{}, made, err
	}
	report, err := parseReport(text)
	if err != nil {
		err = fmt.Errorf("%s is not a report (%w): %s", input(m.from), err, saveAReport)
	}
	return report, made, err
}

func parseReport(text string) (diagnose.Report, error) {
	var saved struct {
		diagnose.Report
		// Other JSON has none, and must not be drawn as a cluster without faults.
		Findings json.RawMessage `json:"findings"`
	}
	// Reading has made line feeds of Unicode's other line ends, which a JSON string may hold.
	err := json.Unmarshal([]byte(strings.ReplaceAll(text, "\n", " ")), &saved)
	if err == nil && saved.Findings == nil {
		return diagnose.Report{}, errors.New(`it has no "findings"`)
	} else if err == nil {
		err = json.Unmarshal(saved.Findings, &saved.Report.Findings)
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		err = fmt.Errorf("it has a misplaced %s", wrong.Value)
	}
	return saved.Report, err
}

// savePage replaces a file in one step. A link, a device or a pipe is written through, never replaced.
func savePage(file string, page []byte) error {
	path, err := filepath.EvalSymlinks(file)
	if err != nil {
		path = file
	}
	if info, statErr := os.Lstat(path); statErr == nil && !info.Mode().IsRegular() {
		err = os.WriteFile(path, page, 0o644)
	} else {
		err = statefile.Write(path, page, 0o644)
	}
	if cause, ok := errors.AsType[*fs.PathError](err); ok { // it names the draft
		return fmt.Errorf("cannot write %s (%w): name a file in a folder that you can write to", file, cause.Err)
	}
	return err
}
