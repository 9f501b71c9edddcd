package cli

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/model"
)

// runLine runs a whole command line, with a default data directory of the test's.
func runLine(t *testing.T, plugin bool, dataDir string, environ []string, line string) (stdout, failure string) {
	root := newRoot(environ)
	if plugin {
		makePlugin(root)
	}
	_ = root.PersistentFlags().Lookup("data-dir").Value.Set(dataDir)
	var out strings.Builder
	root.SetOut(&out)
	root.SetErr(new(strings.Builder))
	root.SetArgs(strings.Fields(line))
	if err := root.ExecuteContext(t.Context()); err != nil {
		failure = complaint(root, err)
	}
	return out.String(), failure
}

func TestWayIsChosen(t *testing.T) {
	node, agent, laptop := t.TempDir(), t.TempDir(), filepath.Join(t.TempDir(), "none")
	// It cannot be read, which shows that it was tried.
	kubeconfig, config := filepath.Join(node, "kubeconfig"), filepath.Join(node, "config.yaml")
	if err := errors.Join(os.Mkdir(filepath.Join(node, "server"), 0o700), os.Mkdir(filepath.Join(agent, "agent"), 0o700), os.WriteFile(kubeconfig, []byte("{"), 0o600), os.WriteFile(config, []byte("kubeconfig: "+kubeconfig), 0o600)); err != nil {
		t.Fatal(err)
	}
	variable := []string{"TWILL_KUBECONFIG=" + kubeconfig}
	for _, c := range []struct {
		plugin, noKubeconfig bool
		dataDir              string
		environ              []string
		line                 string
		wantKubernetes       bool
	}{
		{dataDir: node, line: "status"},
		{dataDir: node, line: "status --node a"},
		{dataDir: node, line: "status", environ: variable},
		{dataDir: node, line: "doctor --cluster --config " + config},
		{dataDir: node, line: "status --kubeconfig " + kubeconfig, wantKubernetes: true},
		{dataDir: node, line: "ping a --context a", wantKubernetes: true},
		{dataDir: node, line: "status", plugin: true, wantKubernetes: true},
		// Where twill runs in pods, even a server's node has only an agent's state.
		{dataDir: agent, line: "status"},
		{dataDir: agent, line: "doctor --cluster", wantKubernetes: true},
		{dataDir: agent, line: "status --node a", wantKubernetes: true},
		{dataDir: agent, line: "status --node a", noKubeconfig: true},
		{dataDir: laptop, line: "status", wantKubernetes: true},
		{dataDir: laptop, line: "doctor", wantKubernetes: true},
		{dataDir: laptop, line: "status --node a", noKubeconfig: true},
		{dataDir: laptop, line: "status --node a", noKubeconfig: true, environ: variable, wantKubernetes: true},
		// A server that has never started has no state.
		{dataDir: laptop, line: "status --config " + config},
		{dataDir: laptop, line: "status --data-dir " + laptop},
	} {
		t.Setenv("KUBECONFIG", either(c.noKubeconfig, laptop, kubeconfig))
		_, failure := runLine(t, c.plugin, c.dataDir, c.environ, c.line)
		if strings.Contains(failure, "cannot read the kubeconfig") != c.wantKubernetes {
			t.Errorf("%+v gave %q", c, failure)
		}
	}
}

func TestPluginGoesByItsName(t *testing.T) {
	for program, want := range map[string]bool{"/bin/kubectl-twill": true, "kubectl-twill.EXE": true, "/kubectl-twill/twill": false} {
		if isPlugin(program) != want {
			t.Errorf("%s is the plugin: %v", program, !want)
		}
	}
	for line, want := range map[string]string{
		"--help":          "kubectl twill [command]",
		"doctor --help":   "  kubectl twill doctor --node",
		"manifest --help": "--data-dir",
		"agent":           `kubectl twill: unknown command "agent" for "kubectl twill": see 'kubectl twill --help'`,
		"ping":            "write kubectl twill ping NODE",
		"status --nope":   "see 'kubectl twill status --help'",
	} {
		stdout, failure := runLine(t, true, t.TempDir(), nil, line)
		if got := stdout + failure; !strings.Contains(got, want) || strings.Contains(got, "uninstall") || strings.Contains(got, "--data-dir") != (want == "--data-dir") {
			t.Errorf("%q gave:\n%s", line, got)
		}
	}
	if help, _ := runLine(t, true, t.TempDir(), nil, "doctor --help"); strings.Contains(help, "this machine has joined") || strings.Contains(help, "not running") {
		t.Errorf("the doctor offers flags that are for a node:\n%s", help)
	}
}

func TestTextFromOtherMachinesStaysText(t *testing.T) {
	const text = "a\x1b[2J\r\u009b\u202eb"
	var out strings.Builder
	cmd := reporting(&cobra.Command{}, func(context.Context, []string) (string, error) { return text, nil }, func(p *printer, text string) {
		printStatus(p, admin.Status{Node: "a", Problems: []string{text}})
		printPing(p, admin.PingResult{Peer: admin.Peer{Name: model.NodeName(text), Reason: text}})
	})
	cmd.SetOut(&out)
	if err := cmd.RunE(cmd, nil); err != nil {
		t.Fatal(err)
	}
	if got := out.String() + complaint(cmd, errors.New(text)); strings.ContainsAny(got, "\x1b\r\u009b\u202e") || strings.Count(got, "[2J") != 4 {
		t.Errorf("got %q", got)
	}
}
