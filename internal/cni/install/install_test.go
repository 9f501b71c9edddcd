package install

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"

	"github.com/twillnet/twill/internal/model"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return data
}

func script(t *testing.T, dir, name, body string) {
	t.Helper()
	must(t, os.MkdirAll(dir, 0o755))
	must(t, os.WriteFile(filepath.Join(dir, name), []byte("#!/bin/sh\n"+body+"\n"), 0o755))
}

// setup puts a stand-in for twill-cni on PATH, and returns its path.
func setup(t *testing.T) (o Options, source string) {
	root, path := t.TempDir(), t.TempDir()
	t.Setenv("PATH", path+string(os.PathListSeparator)+os.Getenv("PATH"))
	script(t, path, pluginName, "exit 1")
	o = Options{BinDir: filepath.Join(root, "opt", "bin"), ConfDir: filepath.Join(root, "net.d"), Socket: "/data/cni.sock"}
	return o, filepath.Join(path, pluginName)
}

func TestInstallWritesOnlyWhatIsWrong(t *testing.T) {
	o, source := setup(t)
	must(t, Check(o))
	if entries, _ := os.ReadDir(filepath.Dir(o.ConfDir)); len(entries) != 0 {
		t.Fatalf("Check made %v", entries)
	}
	must(t, Install(o))
	plugin := filepath.Join(o.BinDir, pluginName)
	for _, path := range []string{plugin, filepath.Join(o.BinDir, "loopback"), filepath.Join(o.ConfDir, confName)} {
		before, err := os.Stat(path)
		must(t, err)
		must(t, Install(o))
		if after, err := os.Stat(path); err != nil || !os.SameFile(before, after) {
			t.Errorf("%s was written again", path)
		}
	}
	must(t, os.Chmod(plugin, 0o644))
	must(t, Install(o))
	if _, err := exec.LookPath(plugin); err != nil || !bytes.Equal(read(t, plugin), read(t, source)) {
		t.Errorf("the plugin was not repaired: %v", err)
	}
}

func TestUpgrade(t *testing.T) {
	if testing.Short() {
		t.Skip("this test builds the plugin")
	}
	o, source := setup(t)
	must(t, os.Remove(source))
	if out, err := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", source, pluginPackage).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	must(t, Install(o))

	// The old plugin keeps running, as it waits for its config.
	old := exec.CommandContext(t.Context(), filepath.Join(o.BinDir, pluginName))
	old.Env = []string{"CNI_COMMAND=STATUS", "CNI_PATH=" + o.BinDir}
	_, err := old.StdinPipe()
	must(t, err)
	must(t, old.Start())
	t.Cleanup(func() { _ = old.Wait() })

	next := append(read(t, source), "the next release"...)
	must(t, os.WriteFile(source, next, 0o755))
	must(t, Install(o))
	for _, name := range []string{pluginName, "loopback"} {
		if !bytes.Equal(read(t, filepath.Join(o.BinDir, name)), next) {
			t.Errorf("%s was not upgraded", name)
		}
	}
}

func TestForeignLoopbackIsKept(t *testing.T) {
	o, _ := setup(t)
	self, err := os.Executable() // a Go program, as the reference plugin is
	must(t, err)
	loopback := filepath.Join(o.BinDir, "loopback")
	must(t, os.MkdirAll(o.BinDir, 0o755))
	must(t, os.Symlink(self, loopback))
	must(t, Install(o))
	if target, _ := os.Readlink(loopback); target != self {
		t.Error("loopback was replaced")
	}
}

func TestConflistOffersWhatAllPluginsSupport(t *testing.T) {
	o, _ := setup(t)
	script(t, o.BinDir, "portmap", `echo '{"supportedVersions":["1.0.0","1.1.0"]}'`)
	script(t, o.BinDir, "tuning", `echo '{"supportedVersions":["0.4.0","1.0.0"]}'`)
	for chain, want := range map[string]string{"": "1.1.0", "portmap": "1.1.0", "tuning portmap": "1.0.0"} {
		var err error
		o.Chain, err = ParseChain(strings.Fields(chain))
		must(t, errors.Join(err, Install(o)))
		data := read(t, filepath.Join(o.ConfDir, confName))
		list, err := libcni.ConfListFromBytes(data)
		must(t, err)
		if list.CNIVersion != want || len(list.Plugins) != 1+len(o.Chain) || !bytes.Contains(list.Plugins[0].Bytes, []byte(o.Socket)) {
			t.Errorf("chain %q: libcni chose %s, want %s, from %s", chain, list.CNIVersion, want, data)
		}
		if !bytes.Contains(data, []byte(`"cniVersion": "1.0.0"`)) {
			t.Errorf("containerd 1.6 cannot use %s", data)
		}
	}
}

func TestAPluginThatNeedsTheHostsLoaderIsChained(t *testing.T) {
	o, _ := setup(t)
	script(t, o.BinDir, "portmap", "")
	if err := os.WriteFile(filepath.Join(o.BinDir, "portmap"), []byte("#!/no/such/loader\n"), 0o700); err != nil {
		t.Fatal(err)
	}
	o.Chain = []json.RawMessage{[]byte(`{"type":"portmap"}`)}
	if list, err := conflist(o); err != nil || !strings.Contains(string(list), "portmap") || strings.Contains(string(list), newVersion) {
		t.Errorf("got %s: %v", list, err)
	}
}

func TestFaultsAreNamedAndNoConfigAppears(t *testing.T) {
	chain := func(t *testing.T, o *Options, body string) {
		script(t, o.BinDir, "portmap", body)
		o.Chain = []json.RawMessage{[]byte(`{"type":"portmap"}`)}
	}
	for want, spoil := range map[string]func(*testing.T, *Options){
		"put it beside twill":     func(t *testing.T, _ *Options) { t.Setenv("PATH", t.TempDir()) },
		"--cni-bin-dir":           func(_ *testing.T, o *Options) { o.BinDir = filepath.Join(os.DevNull, "bin") },
		"--cni-conf-dir":          func(_ *testing.T, o *Options) { o.ConfDir = filepath.Join(os.DevNull, "net.d") },
		"install it there":        func(_ *testing.T, o *Options) { o.Chain = []json.RawMessage{[]byte(`{"type":"sbr"}`)} },
		"does not answer VERSION": func(t *testing.T, o *Options) { chain(t, o, "exit 3") },
		"does not support CNI":    func(t *testing.T, o *Options) { chain(t, o, `echo '{"supportedVersions":["0.4.0"]}'`) },
	} {
		t.Run(want, func(t *testing.T) {
			o, _ := setup(t)
			spoil(t, &o)
			for _, err := range []error{Check(o), Install(o)} {
				if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") {
					t.Errorf("got %v", err)
				}
			}
			if _, err := os.Stat(filepath.Join(o.ConfDir, confName)); err == nil {
				t.Error("the config was written")
			}
		})
	}
}

func TestParseChain(t *testing.T) {
	chain, err := ParseChain([]string{"portmap", " bandwidth\r\n", "sbr", `{"type":"tuning","mtu":1300}`})
	const want = `[{"type":"portmap","capabilities":{"portMappings":true}} {"type":"bandwidth","capabilities":{"bandwidth":true}} {"type":"sbr"} {"type":"tuning","mtu":1300}]`
	if got := fmt.Sprintf("%s", chain); err != nil || got != want {
		t.Errorf("got %s, %v", got, err)
	}
	for _, bad := range []string{"", "portmap,tuning", "../sbr", `{"type":"../sbr"}`, `{"mtu":1}`, `{"type":"tuning"`, `["portmap"]`, "twill-cni"} {
		if _, err := ParseChain([]string{bad}); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func TestShadowedBy(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{confName, "05-old.conflist.bak", "99-loopback.conf"} {
		must(t, os.WriteFile(filepath.Join(dir, name), nil, 0o600))
	}
	if got := ShadowedBy(dir, ""); got != "" {
		t.Errorf("got %s, want none", got)
	}
	flannel := filepath.Join(dir, "10-flannel.conflist")
	must(t, os.WriteFile(flannel, nil, 0o600))
	if got := ShadowedBy(dir, ""); got != flannel {
		t.Errorf("got %q, want %s", got, flannel)
	}
}

func TestTheConfigMovesWithTheMigration(t *testing.T) {
	o, _ := setup(t)
	must(t, os.MkdirAll(o.ConfDir, 0o755))
	must(t, os.WriteFile(filepath.Join(o.ConfDir, "10-flannel.conflist"), nil, 0o600))
	for _, step := range []struct {
		stage model.Stage
		want  string
	}{
		{model.StageStandby, "10-flannel.conflist"},
		{model.StageSwitched, "05-twill.conflist 10-flannel.conflist"},
		{model.StageStandby, "10-flannel.conflist"},
		{model.StageSwitched, "05-twill.conflist 10-flannel.conflist"},
		{model.StageFinished, "10-twill.conflist"},
	} {
		o.Stage = step.stage
		if must(t, Install(o)); o.Stage == model.StageFinished {
			must(t, RemoveFlannel(o.ConfDir))
		}
		names, err := fs.Glob(os.DirFS(o.ConfDir), "*")
		if must(t, err); strings.Join(names, " ") != step.want || ShadowedBy(o.ConfDir, o.Stage) != "" {
			t.Errorf("at %s the folder has %v, with %q in front", o.Stage, names, ShadowedBy(o.ConfDir, o.Stage))
		}
	}
}
