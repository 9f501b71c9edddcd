package kubeapi

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// A server logs this error, and shows it in its status.
func TestAFaultyKubeconfigIsNotQuoted(t *testing.T) {
	path := filepath.Join(t.TempDir(), "kubeconfig")
	if err := os.WriteFile(path, []byte("users: [{name: a, user: {token: s3cret}}, {name: a, user: {token: s3cret}}]"), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := FromKubeconfig(path); err == nil || !strings.Contains(err.Error(), "duplicate name") || strings.Contains(err.Error(), "s3cret") {
		t.Errorf("got %v", err)
	}
}
