package main

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strconv"

	"go.yaml.in/yaml/v3"
)

// packageSource has the part of nfpm's description that never changes, and the scripts that it names.
const packageSource = "deploy/package"

// content is a file as nfpm's description lists it.
type content struct {
	Source      string   `yaml:"src,omitempty"`
	Destination string   `yaml:"dst"`
	Type        string   `yaml:"type,omitempty"`
	Packager    string   `yaml:"packager"`
	Info        fileInfo `yaml:"file_info"`
}

type fileInfo struct {
	Mode fs.FileMode `yaml:"mode"`
}

// writePackages leaves a deb and an rpm of those names in r.work.
func (r release) writePackages(ctx context.Context, t target, files []file, deb, rpm string) error {
	stage, err := os.MkdirTemp(r.work, "")
	if err != nil {
		return err
	}
	contents, err := stageFiles(stage, files)
	if err != nil {
		return err
	}
	fixed, err := os.ReadFile(filepath.Join(packageSource, "nfpm.yaml"))
	if err != nil {
		return err
	}
	varying, err := yaml.Marshal(map[string]any{"version": r.version, "mtime": r.time, "contents": contents})
	if err != nil {
		return err
	}
	description := filepath.Join(stage, "nfpm.yaml")
	if err := os.WriteFile(description, append(fixed, varying...), 0o600); err != nil {
		return err
	}
	scripts, err := filepath.Abs(packageSource)
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, "go", "run", "-C", "build/nfpm", ".", scripts, description,
		t.debArch, filepath.Join(r.work, deb), t.rpmArch, filepath.Join(r.work, rpm))
	cmd.Stderr = os.Stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("package for %s: %w", t, err)
	}
	return nil
}

// stageFiles writes the files where nfpm can read them. It is told every mode, so the umask has no say.
func stageFiles(stage string, files []file) (contents []content, _ error) {
	for i, f := range files {
		c := content{Source: filepath.Join(stage, strconv.Itoa(i)), Info: fileInfo{f.mode}}
		if f.linkTo != "" {
			c.Source, c.Type = f.linkTo, "symlink"
		} else if err := os.WriteFile(c.Source, f.data, 0o600); err != nil {
			return nil, err
		}
		if f.installed == configPath {
			c.Type = "config|noreplace"
		}
		inDeb, inRPM := c, c
		inDeb.Packager, inDeb.Destination = "deb", f.installed
		inRPM.Packager, inRPM.Destination = "rpm", cmp.Or(f.installedByRPM, f.installed)
		contents = append(contents, inDeb, inRPM)
		// rpm removes only the folders that a package lists.
		if folder := path.Dir(inRPM.Destination); path.Base(folder) == "twill" {
			contents = append(contents, content{Destination: folder, Type: "dir", Packager: "rpm", Info: fileInfo{0o755}})
		}
	}
	return contents, nil
}
