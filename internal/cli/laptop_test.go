package cli

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestLaptopHasOnlyWhatNeedsNoNode(t *testing.T) {
	dataDir := t.TempDir() // on a node, what is in it would keep questions from going to Kubernetes
	if err := os.WriteFile(filepath.Join(dataDir, "lock"), nil, 0o600); err != nil {
		t.Fatal(err)
	}
	run := func(line string) string {
		root := newRoot([]string{"TWILL_DATA_DIR=" + dataDir})
		makeLaptop(root)
		var out strings.Builder
		root.SetOut(&out)
		root.SetArgs(strings.Fields(line))
		if err := root.ExecuteContext(t.Context()); err != nil {
			return oneLine(err)
		}
		return out.String()
	}
	for line, want := range map[string]string{
		"agent --token":      "'twill agent' is for a node, which needs Linux or Windows",
		"get nodes -o json":  "'twill get' is for a node",
		"use-balancer FILE":  "'twill use-balancer' is for a node",
		"status --node home": "kubeconfig",
		"version":            "twill dev",
		"completion zsh":     "#compdef twill",
		"manifest --image a": "kind: DaemonSet",
	} {
		if got := run(line); !strings.Contains(got, want) {
			t.Errorf("twill %s printed %.300q, want %q", line, got, want)
		}
	}
	if help := run("--help"); strings.Contains(help, "uninstall") || !strings.Contains(help, "doctor") {
		t.Errorf("the help should list only what works:\n%s", help)
	}
}
