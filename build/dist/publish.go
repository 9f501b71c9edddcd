package main

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const sumsName = "SHA256SUMS"

func create(path string, fill func(*os.File) error) error {
	to, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(fill(to), to.Close())
}

// publish moves finished files to out, with their sums. Those of the last run go, so that a
// pattern such as *.deb finds one version. Whatever else is there, such as an image, stays.
func publish(work, out string, names []string) error {
	last, err := os.ReadFile(filepath.Join(out, sumsName))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for line := range strings.Lines(string(last)) {
		if _, name, _ := strings.Cut(strings.TrimSpace(line), "  "); strings.HasPrefix(name, "twill") && name == filepath.Base(name) {
			if err := os.Remove(filepath.Join(out, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	var sums []byte
	for _, name := range slices.Sorted(slices.Values(names)) {
		data, err := os.ReadFile(filepath.Join(work, name))
		if err != nil {
			return err
		}
		sums = fmt.Appendf(sums, "%x  %s\n", sha256.Sum256(data), name)
		if err := os.Rename(filepath.Join(work, name), filepath.Join(out, name)); err != nil {
			return err
		}
	}
	return os.WriteFile(filepath.Join(out, sumsName), sums, 0o644)
}
