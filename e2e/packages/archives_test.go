//go:build linux

package packages

import (
	"debug/buildinfo"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
)

var all = flag.Bool("all", false, "expect every target, and not only this machine's")

// shell runs a line in a folder, with arguments as $1 and so on.
func shell(t *testing.T, dir, line string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "bash", append([]string{"-eo", "pipefail", "-c", line, "bash"}, args...)...)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "LC_ALL=C")
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", line, err, out)
	}
	return strings.TrimSpace(string(out))
}

func needBuild(t *testing.T) {
	if t.Parallel(); testing.Short() {
		t.Skip("needs the packages")
	}
}

func TestAFreshCloneGivesTheSameBytes(t *testing.T) {
	needBuild(t)
	var sums []string
	for _, folder := range []string{ofCheckout, ofClone} {
		dir := filepath.Dir(built(t, folder, "SHA256SUMS"))
		sums = append(sums, shell(t, dir, "sha256sum twill* | diff - SHA256SUMS; cat SHA256SUMS"))
	}
	if sums[0] != sums[1] {
		t.Errorf("the checkout gave\n%s\nand its clone\n%s", sums[0], sums[1])
	}
}

func TestArchivesHoldWhatEachSystemNeeds(t *testing.T) {
	needBuild(t)
	const (
		laptop  = "LICENSE completions/_twill completions/twill.bash completions/twill.fish kubectl-twill twill"
		linux   = "LICENSE completions/_twill completions/twill.bash completions/twill.fish config.yaml kubectl-twill systemd/twill-agent.service systemd/twill-server.service twill twill-cni"
		windows = "LICENSE check-windows-node.ps1 completions/twill.ps1 twill-cni.exe twill.exe"
	)
	for _, c := range []struct{ suffix, os, arch, files, emulator string }{
		{"linux_amd64.tar.gz", "linux", "amd64", linux, ""},
		{"linux_arm64.tar.gz", "linux", "arm64", linux, "qemu-aarch64"},
		{"linux_armv7.tar.gz", "linux", "arm", linux, "qemu-arm"},
		{"darwin_amd64.tar.gz", "darwin", "amd64", laptop, ""},
		{"darwin_arm64.tar.gz", "darwin", "arm64", laptop, ""},
		{"windows_amd64.zip", "windows", "amd64", windows, ""},
	} {
		native := c.os == runtime.GOOS && c.arch == runtime.GOARCH
		if !native && !*all {
			continue
		}
		t.Run(c.suffix, func(t *testing.T) {
			archive, dir, program := built(t, ofCheckout, "*_"+c.suffix), t.TempDir(), "twill"
			if c.os == "windows" {
				shell(t, dir, `unzip -q "$1"`, archive)
				program += ".exe"
			} else {
				shell(t, dir, `tar -xzf "$1"`, archive)
			}
			dir = filepath.Join(dir, strings.TrimSuffix(strings.TrimSuffix(filepath.Base(archive), ".zip"), ".tar.gz"))
			if got := shell(t, dir, `find . ! -type d -printf '%P\n' | sort | xargs`); got != c.files {
				t.Errorf("it has %s, want %s", got, c.files)
			}
			info, err := buildinfo.ReadFile(filepath.Join(dir, program))
			must(t, err)
			for key, value := range map[string]string{"GOOS": c.os, "GOARCH": c.arch, "-trimpath": "true"} {
				if !slices.Contains(info.Settings, debug.BuildSetting{Key: key, Value: value}) {
					t.Errorf("%s is not %s: %v", key, value, info.Settings)
				}
			}
			if native {
				checkNative(t, dir)
			} else if c.emulator != "" {
				shell(t, dir, `$1 ./twill manifest --image a | grep DaemonSet; CNI_COMMAND=VERSION $1 ./twill-cni </dev/null | grep 1.1.0`, c.emulator)
			}
		})
	}
}

func checkNative(t *testing.T, dir string) {
	for _, shellName := range [][2]string{{"bash", "twill.bash"}, {"zsh", "_twill"}, {"fish", "twill.fish"}} {
		shell(t, dir, `./twill completion $1 | diff - completions/$2`, shellName[:]...)
	}
	shell(t, dir, `grep ^ExecStart=/usr/local/bin/twill systemd/twill-agent.service`)
	// Every key of the example must be the flag of some command.
	got := shell(t, dir, `sed -E 's/^#([a-z])/\1/' config.yaml >all.yaml; ./twill version --config all.yaml`)
	if !strings.HasPrefix(got, "twill ") || got == "twill dev" {
		t.Errorf("the version is %q", got)
	}
}
