package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func TestVersionsSortAsTheHistoryDoes(t *testing.T) {
	made := time.Date(2026, 3, 4, 5, 6, 7, 0, time.UTC)
	_, noDpkg := exec.LookPath("dpkg")
	var previous string
	for _, c := range [][2]string{
		{"dev", "0.0.0~20260304050607"},
		{"0123456789ab", "0.0.0~20260304050607.g0123456789ab"},
		{"0123456789ab-dirty", "0.0.0~20260304050607.g0123456789ab+dirty"},
		{"v1.2.3-rc.1", "1.2.3~rc.1"},
		{"v1.2.3-rc.1-2-gfedcba987654", "1.2.3~rc.1+2.gfedcba987654"},
		{"v1.2.3", "1.2.3"},
		{"v1.2.3-9-gfedcba987654", "1.2.3+9.gfedcba987654"},
		{"v1.2.3-10-g0123456789ab-dirty", "1.2.3+10.g0123456789ab+dirty"},
		{"1.2.4-dirty", "1.2.4+dirty"},
	} {
		got, err := packageVersion(c[0], made)
		if got != c[1] {
			t.Errorf("%s gave %q and %v, want %s", c[0], got, err, c[1])
		}
		if noDpkg == nil {
			if out, err := exec.Command("dpkg", "--compare-versions", previous, "lt", got).CombinedOutput(); err != nil || len(out) > 0 {
				t.Errorf("dpkg does not put %s before %s: %v %s", previous, got, err, out)
			}
		}
		previous = got
	}
}

func TestTargetsAreChosenByNameOrSystem(t *testing.T) {
	for only, want := range map[string]string{
		"":                      "[linux/amd64 linux/arm64 linux/armv7 windows/amd64 darwin/amd64 darwin/arm64]",
		"darwin, linux/armv7":   "[linux/armv7 darwin/amd64 darwin/arm64]",
		"windows windows/amd64": "[windows/amd64]",
	} {
		if got, err := chooseTargets(only); fmt.Sprint(got) != want {
			t.Errorf("%q gave %v and %v, want %s", only, got, err, want)
		}
	}
}

func TestMistakesAreRefusedBeforeCompiling(t *testing.T) {
	t.Chdir("../..")
	t.Setenv("PATH", "") // there is neither git nor a compiler to reach
	for _, c := range []struct {
		options
		epoch, cure string
	}{
		{options{only: "linux/x86_64"}, "1", "set ONLY to some of [linux/amd64"},
		{options{version: "latest"}, "1", "set VERSION to one such as v1.2.3"},
		{options{}, "", "set SOURCE_DATE_EPOCH"},
		{options{}, "2026-03-04", "seconds since 1970"},
	} {
		t.Setenv("SOURCE_DATE_EPOCH", c.epoch)
		if err := run(t.Context(), c.options); err == nil || !strings.Contains(err.Error(), c.cure) {
			t.Errorf("%+v gave %v", c, err)
		}
	}
}

func TestPublishingReplacesOnlyTheLastRun(t *testing.T) {
	out := t.TempDir()
	for _, name := range []string{"twill-image.tar", "twill_1.deb", "twill_2.deb"} {
		work := t.TempDir()
		if name == "twill-image.tar" {
			work = out
		}
		err := os.WriteFile(filepath.Join(work, name), nil, 0o644)
		if err == nil && work != out {
			err = publish(work, out, []string{name})
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	if entries, _ := os.ReadDir(out); fmt.Sprint(entries) != "[- SHA256SUMS - twill-image.tar - twill_2.deb]" {
		t.Errorf("the folder has %v", entries)
	}
}
