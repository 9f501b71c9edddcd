package internal_test

import (
	"bytes"
	"encoding/json"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// listed is a package as "go list" describes it.
type listed struct {
	ImportPath, Dir string
	GoFiles         []string
	ImportMap       map[string]string
}

// importer finds the packages that have been checked, by the names that one package has for them.
type importer struct {
	checked map[string]*types.Package
	renamed map[string]string
}

func (i importer) Import(path string) (*types.Package, error) {
	if vendored, ok := i.renamed[path]; ok {
		path = vendored
	}
	if p := i.checked[path]; p != nil {
		return p, nil
	}
	return nil, os.ErrNotExist
}

// Compiling for a platform takes minutes. Checking types, and in twill's own functions alone, takes seconds. It finds
// what a system lacks, and constants that overflow 32 bits.
func TestOtherPlatformsTypeCheck(t *testing.T) {
	if testing.Short() {
		t.Skip("reads every dependency")
	}
	files, parsed := token.NewFileSet(), map[string]*ast.File{}
	for _, target := range []struct{ os, arch, programs string }{{"darwin", "arm64", "./cmd/twill"}, {"linux", "arm", "./cmd/..."}} {
		cmd := exec.Command("go", "list", "-deps", "-json=ImportPath,Dir,GoFiles,ImportMap", target.programs)
		cmd.Dir, cmd.Env, cmd.Stderr = "..", append(os.Environ(), "CGO_ENABLED=0", "GOOS="+target.os, "GOARCH="+target.arch), os.Stderr
		out, err := cmd.Output()
		if err != nil {
			t.Fatalf("listing the packages of %s/%s: %v", target.os, target.arch, err)
		}
		checked := map[string]*types.Package{"unsafe": types.Unsafe}
		for decoder := json.NewDecoder(bytes.NewReader(out)); decoder.More(); {
			var p listed
			if err := decoder.Decode(&p); err != nil {
				t.Fatal(err)
			}
			if checked[p.ImportPath] != nil {
				continue
			}
			var trees []*ast.File
			for _, name := range p.GoFiles {
				path := filepath.Join(p.Dir, name)
				if parsed[path] == nil {
					if parsed[path], err = parser.ParseFile(files, path, nil, parser.SkipObjectResolution); err != nil {
						t.Fatal(err)
					}
				}
				trees = append(trees, parsed[path])
			}
			config := types.Config{
				Importer: importer{checked, p.ImportMap}, Sizes: types.SizesFor("gc", target.arch),
				IgnoreFuncBodies: !strings.HasPrefix(p.ImportPath, module),
				Error:            func(err error) { t.Errorf("%s/%s: %v", target.os, target.arch, err) },
			}
			checked[p.ImportPath], _ = config.Check(p.ImportPath, files, trees, nil) // Error has had them
		}
		if checked[module+"cmd/twill"] == nil {
			t.Errorf("%s/%s: twill was not among the packages", target.os, target.arch)
		}
	}
}
