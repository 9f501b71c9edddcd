package main

import (
	"bytes"
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"
)

// A file is one thing that is shipped.
type file struct {
	// name is its path in an archive, and installed its path from a package.
	name, installed string
	// installedByRPM is set where that differs.
	installedByRPM string
	mode           fs.FileMode
	data           []byte
	// linkTo makes it a symbolic link.
	linkTo string
}

const configPath = "/etc/twill/config.yaml"

// contents lists a target's files, given the folder with its programs.
func (r release) contents(t target, programs string) (files []file, err error) {
	read := func(elements ...string) []byte {
		data, readErr := os.ReadFile(filepath.Join(elements...))
		err = errors.Join(err, readErr)
		return data
	}
	// The scripts ask the program for every word, so they depend on its name alone.
	var bash, zsh, fish, powershell bytes.Buffer
	root := &cobra.Command{Use: "twill"}
	err = errors.Join(root.GenBashCompletionV2(&bash, true), root.GenZshCompletion(&zsh), root.GenFishCompletion(&fish, true), root.GenPowerShellCompletionWithDesc(&powershell))

	files = []file{{name: "LICENSE", installed: "/usr/share/doc/twill/copyright", installedByRPM: "/usr/share/licenses/twill/LICENSE", mode: 0o644, data: r.source.Licence}}
	if t.OS == "windows" {
		files = append(files,
			file{name: "twill.exe", mode: 0o755, data: read(programs, "twill.exe")},
			file{name: "twill-cni.exe", mode: 0o755, data: read(programs, "twill-cni.exe")},
			file{name: "check-windows-node.ps1", mode: 0o644, data: read("scripts/check-windows-node.ps1")},
			file{name: "completions/twill.ps1", mode: 0o644, data: powershell.Bytes()})
		return files, err
	}
	files = append(files,
		file{name: "twill", installed: "/usr/bin/twill", mode: 0o755, data: read(programs, "twill")},
		file{name: "kubectl-twill", installed: "/usr/bin/kubectl-twill", mode: 0o777, linkTo: "twill"},
		file{name: "completions/twill.bash", installed: "/usr/share/bash-completion/completions/twill", mode: 0o644, data: bash.Bytes()},
		file{name: "completions/_twill", installed: "/usr/share/zsh/vendor-completions/_twill", installedByRPM: "/usr/share/zsh/site-functions/_twill", mode: 0o644, data: zsh.Bytes()},
		file{name: "completions/twill.fish", installed: "/usr/share/fish/vendor_completions.d/twill.fish", mode: 0o644, data: fish.Bytes()})
	if t.OS == "linux" {
		files = append(files,
			file{name: "twill-cni", installed: "/usr/bin/twill-cni", mode: 0o755, data: read(programs, "twill-cni")},
			file{name: "config.yaml", installed: configPath, mode: 0o600, data: read("deploy/config.yaml")})
		for _, unit := range []string{"systemd/twill-server.service", "systemd/twill-agent.service"} {
			files = append(files, file{name: unit, installed: "/usr/lib/systemd/system/" + path.Base(unit), mode: 0o644, data: read("deploy", unit)})
		}
	}
	return files, err
}

// inArchive puts the files in a folder, in order. What is installed by hand belongs in /usr/local.
func inArchive(folder string, files []file) []file {
	files = slices.Clone(files)
	for i, f := range files {
		if files[i].name = path.Join(folder, f.name); path.Ext(f.name) == ".service" {
			files[i].data = bytes.ReplaceAll(f.data, []byte("=/usr/bin/"), []byte("=/usr/local/bin/"))
		}
	}
	slices.SortFunc(files, func(a, b file) int { return cmp.Compare(a.name, b.name) })
	return files
}
