package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
)

func TestMistakesAreRefusedBeforeCompiling(t *testing.T) {
	t.Chdir("../..")
	t.Setenv("PATH", "") // there is no compiler to reach
	for phrase, o := range map[string]options{
		"set ARCH to amd64 or arm64": {arch: "x86_64"},
		"leave out ARCH":             {arch: "arm64", push: "127.0.0.1:0/twill:tag"},
		"name it in full":            {push: "twill"},
		"set WINDOWS to yes or no":   {windows: "2022"},
		"has spaces or quotes":       {version: "v1 beta"},
	} {
		if err := run(t.Context(), o); err == nil || !strings.Contains(err.Error(), phrase) {
			t.Errorf("%+v gave %v, want an error with %q", o, err, phrase)
		}
	}
}

func TestWindowsIsBuiltUnlessTurnedOff(t *testing.T) {
	for o, want := range map[options]string{
		{arch: "arm64"}:                "[linux/arm64 windows/amd64]",
		{arch: "amd64", windows: "no"}: "[linux/amd64]",
		{push: "a"}:                    "[linux/amd64 linux/arm64 windows/amd64]",
		{push: "a", windows: "0"}:      "[linux/amd64 linux/arm64]",
	} {
		if got, err := o.platforms(); fmt.Sprint(got) != want {
			t.Errorf("%+v gave %v and %v, want %s", o, got, err, want)
		}
	}
}

// The linker ignores a variable that does not exist, so this builds a small program around the
// real package.
func TestVersionIsStamped(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("runs a Linux program")
	}
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	checkout := t.TempDir()
	check(os.CopyFS(filepath.Join(checkout, "internal/version"), os.DirFS("../../internal/version")))
	t.Chdir(checkout)
	check(os.MkdirAll("cmd/twill", 0o755))
	for name, content := range map[string]string{
		"LICENSE":           "terms",
		"go.mod":            "module github.com/twillnet/twill\ngo 1.26",
		"cmd/twill/main.go": `package main; import "github.com/twillnet/twill/internal/version"; func main() { print(version.String()) }`,
	} {
		check(os.WriteFile(name, []byte(content), 0o644))
	}

	b, err := newBuilder(t.Context(), "v1.2.3")
	check(err)
	defer b.close()
	contents, err := b.compile(t.Context(), linux(runtime.GOARCH))
	check(err)
	if got, err := exec.Command(filepath.Join(contents.BinDir, "twill")).CombinedOutput(); string(got) != "v1.2.3" {
		t.Errorf("the program says %q: %v", got, err)
	}
}
