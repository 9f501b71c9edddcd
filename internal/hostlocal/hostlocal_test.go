package hostlocal

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestSharing(t *testing.T) {
	dir, addr := t.TempDir(), netip.MustParseAddr
	for path, content := range map[string]string{
		"cbr0/10.244.1.2": "abc\r\neth0", "cbr0/10.244.1.3": "", "cbr0/lock": "",
		"renamed/fd44::2": "abc\r\neth0", "renamed/last_reserved_ip.1": "fd44::2",
		"podman/10.88.0.2": "def\r\neth0", "podman/last_reserved_ip.0": "10.88.0.2",
	} {
		path = filepath.Join(dir, path)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil || os.WriteFile(path, []byte(content), 0o600) != nil {
			t.Fatal(path, err)
		}
	}
	files := func() string {
		paths, _ := filepath.Glob(dir + "/*/*[.:]*[.:]*")
		return strings.ReplaceAll(fmt.Sprint(paths), dir+"/", "")
	}
	leases := Open(dir, []netip.Prefix{netip.MustParsePrefix("10.244.1.0/24"), netip.MustParsePrefix("fd44::/64")})

	// An empty file is one that the plugin is writing just now.
	for text, want := range map[string]bool{"10.244.1.2": false, "10.244.1.3": false, "fd44::2": false, "10.244.1.4": true} {
		for range 2 {
			if got, err := leases.Claim(addr(text)); got != want || err != nil {
				t.Errorf("claiming %s gives %v, %v", text, got, err)
			}
		}
	}
	if theirs, err := leases.Theirs(); fmt.Sprint(theirs) != "[10.244.1.2 10.244.1.3 fd44::2]" || err != nil {
		t.Errorf("the plugin has %v, %v", theirs, err)
	}

	err := leases.Keep(map[netip.Addr]bool{addr("10.244.1.2"): true, addr("10.244.1.9"): true})
	if err == nil || !strings.Contains(err.Error(), "flannel has given 10.244.1.2 to a pod too") {
		t.Errorf("an address that both hold gives %v", err)
	}
	if got, want := files(), "[cbr0/10.244.1.2 cbr0/10.244.1.3 cbr0/10.244.1.9 podman/10.88.0.2 renamed/10.244.1.9 renamed/fd44::2]"; got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	if err := leases.Remove(); err != nil || files() != "[podman/10.88.0.2]" {
		t.Errorf("removing gives %v, and leaves %s", err, files())
	}
}
