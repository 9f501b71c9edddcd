// Package internal_test holds the rules about which package may depend on which.
package internal_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/twillnet/twill/"

// pure packages take events, the time and a seed, and do no I/O.
var pure = []string{"model", "api/v1alpha1", "wire", "ipam", "traverse", "plan", "links", "balance", "expose", "policy", "diagnose", "survey", "flannel", "k3s", "migrate"}

// list returns the words that "go list" prints from the top of the module.
func list(t *testing.T, args ...string) []string {
	t.Helper()
	cmd := exec.Command("go", append([]string{"list"}, args...)...)
	cmd.Dir, cmd.Env, cmd.Stderr = "..", append(os.Environ(), "GOOS=linux"), os.Stderr
	out, err := cmd.Output()
	if err != nil || len(out) == 0 {
		t.Fatalf("go list %q printed %q: %v", args, out, err)
	}
	return strings.Fields(string(out))
}

func forbid(t *testing.T, who, pattern string, packages []string) {
	t.Helper()
	for _, name := range packages {
		if regexp.MustCompile(`^(` + pattern + `)(/|$)`).MatchString(name) {
			t.Errorf("%s must not depend on %s", who, name)
		}
	}
}

func TestPurePackagesImportNoIO(t *testing.T) {
	allowed := regexp.MustCompile(`^(net/netip|math/rand/v2|` + module + `internal/(wire/pb|` + strings.Join(pure, "|") + `))$`)
	for _, name := range pure {
		imports := slices.DeleteFunc(list(t, "-f", `{{join .Imports " "}}`, "./internal/"+name), allowed.MatchString)
		forbid(t, name, `net|os|syscall|log|math/rand|golang.org/x/(sys|net)|google.golang.org/grpc|go.etcd.io|(sigs\.)?k8s.io|`+
			`github.com/(vishvananda|google/nftables)|golang.zx2c4.com|`+module+`internal`, imports)
		if name != "wire" { // sealing needs nonces
			forbid(t, name, "crypto/rand", imports)
		}
	}
}

func TestPurePackagesReadNoClockOrGlobalRandomness(t *testing.T) {
	impure := regexp.MustCompile(`^(time\.(Now|Since|Until|Sleep|After|AfterFunc|Tick|NewTimer|NewTicker)|rand\.(N|Int.*|Uint.*|Float.*|Perm|Shuffle|.*Float64))$`)
	for _, name := range pure {
		for _, file := range list(t, "-f", `{{join .GoFiles " "}}`, "./internal/"+name) {
			files := token.NewFileSet()
			tree, err := parser.ParseFile(files, filepath.Join(name, file), nil, 0)
			if err != nil {
				t.Fatal(err)
			}
			for node := range ast.Preorder(tree) {
				if s, ok := node.(*ast.SelectorExpr); ok {
					if x, ok := s.X.(*ast.Ident); ok && impure.MatchString(x.Name+"."+s.Sel.Name) {
						t.Errorf("%s uses %s.%s: take it as an argument", files.Position(s.Pos()), x.Name, s.Sel.Name)
					}
				}
			}
		}
	}
}

func TestProductLinksNoTestCode(t *testing.T) {
	forbid(t, "the product", module+`(lab|e2e|bench)|tailscale.com|github.com/slackhq/nebula`, list(t, "-deps", "./cmd/...", "./internal/..."))
	forbid(t, "the product", module+`(build|internal/frozen|internal/kube/kubetest|internal/store/storetest|internal/tenantca/catest|internal/hns/hnstest)|github.com/google/go-containerregistry`, list(t, "-deps", "./cmd/..."))
}

// The rest of twill, its tests included, speaks of Kubernetes in twill's own types.
func TestOnlyKubeImportsKubernetes(t *testing.T) {
	const format = `{{.ImportPath}},{{join .Imports ","}},{{join .TestImports ","}},{{join .XTestImports ","}}`
	for _, line := range list(t, "-f", format, "./...") {
		name, imports, _ := strings.Cut(line, ",")
		if !strings.HasPrefix(name+"/", module+"internal/kube/") {
			forbid(t, name, `k8s.io|sigs.k8s.io/controller-runtime`, strings.Split(imports, ","))
		}
	}
}

// etcd's own main would tell systemd that twill is ready, and refuses 32-bit processors.
func TestEtcdIsOnlyEmbedded(t *testing.T) {
	forbid(t, "twill", `go.etcd.io/etcd/server/v3/etcdmain`, list(t, "-deps", "./cmd/twill"))
}

// The plugin starts for every pod.
func TestPluginStaysSmall(t *testing.T) {
	forbid(t, "twill-cni", `go.etcd.io|google.golang.org/(grpc|protobuf)|github.com/(spf13/cobra|google/nftables)|net/http|(sigs\.)?k8s.io`, list(t, "-deps", "./cmd/twill-cni"))
}

// "go install" refuses a module that has any.
func TestModuleHasNoReplaceLines(t *testing.T) {
	mod, err := os.ReadFile("../go.mod")
	if err != nil {
		t.Fatal(err)
	}
	if line := regexp.MustCompile(`(?m)^\s*replace\b.*`).Find(mod); line != nil {
		t.Errorf("go.mod has %q", line)
	}
}
