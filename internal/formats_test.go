package internal_test

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// This file finds what is stored by reading the product's source, so that nothing new goes without a fixture.

const howToFreeze = "add a test that calls frozen.State for it, as docs/compatibility.md says"

// literals returns the first group of each match in the product's files that have the text.
func literals(t *testing.T, text, pattern string) (found []string) {
	t.Helper()
	err := filepath.WalkDir(".", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		source, err := os.ReadFile(path)
		if bytes.Contains(source, []byte(text)) {
			for _, match := range regexp.MustCompile(pattern).FindAllSubmatch(source, -1) {
				found = append(found, string(match[1]))
			}
		}
		return err
	})
	if err != nil || len(found) < 8 {
		t.Fatalf("the search for %s found only %q: %v", pattern, found, err)
	}
	return found
}

func exists(patterns ...string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		paths, _ := filepath.Glob(pattern) // the patterns are sound
		return len(paths) > 0
	})
}

func TestEveryStateFileHasAFixture(t *testing.T) {
	notState := []string{"report.json", "exams.json", "status.json", "nodes.json", "clustercidrs.json", "net-conf.json"} // the doctor's bundle, and flannel's
	for _, name := range literals(t, "", `"([-\w]+\.json)"`) {
		if !slices.Contains(notState, name) && !exists("*/testdata/v*/"+name, "*/*/testdata/v*/"+name) {
			t.Errorf("no testdata/v1/%s shows what that file holds: %s, or list it here if twill never reads it back", name, howToFreeze)
		}
	}
}

func TestEveryKindOfRecordHasAFixture(t *testing.T) {
	for _, kind := range literals(t, "package registry", `store\.Kind = "(\w+)"`) {
		if !exists("registry/testdata/v*/"+kind+".json", "registry/testdata/v*/"+kind+"-*.json") {
			t.Errorf("there is no registry/testdata/v1/%s.json: %s", kind, howToFreeze)
		}
	}
}
