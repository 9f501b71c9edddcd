package agent

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/twillnet/twill/internal/frozen"
)

// Kubelets' units read it.
func TestNodeEnvKeepsItsVariables(t *testing.T) {
	dir := t.TempDir()
	if err := writeNodeEnv(dir, []netip.Addr{netip.MustParseAddr("10.42.1.1"), netip.MustParseAddr("fd42::1")}); err != nil {
		t.Fatal(err)
	}
	content, err := os.ReadFile(filepath.Join(dir, "node.env"))
	if err != nil {
		t.Fatal(err)
	}
	frozen.Names(t, filepath.Join(firstFormat, "node.env"), strings.Fields(string(content)))
}
