package cli

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestHostConfigIsOnlyForThisMachinesTwill(t *testing.T) {
	path := filepath.Join(t.TempDir(), "config.yaml")
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct{ line, variable, file, want string }{
		{line: "status", file: path, want: path},
		{line: "get nodes", variable: "TWILL_DATA_DIR=", file: path, want: path},
		{line: "status", file: path + ".absent"},
		{line: "status --config mine", file: path, want: "mine"},
		{line: "status --data-dir other", file: path},
		{line: "status", variable: "TWILL_DATA_DIR=other", file: path},
		{line: "manifest", file: path},
		{line: "gateway tunnel", file: path},
	} {
		cmd, flags, err := newRoot(nil).Find(strings.Fields(c.line))
		if err == nil {
			err = cmd.ParseFlags(flags)
		}
		if err != nil {
			t.Fatal(err)
		}
		useHostConfig(cmd, []string{c.variable}, c.file)
		if got := cmd.Flag("config").Value.String(); got != c.want {
			t.Errorf("%s twill %s reads %q, want %q", c.variable, c.line, got, c.want)
		}
	}
}
