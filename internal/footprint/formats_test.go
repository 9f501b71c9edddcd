package footprint

import (
	"testing"

	"github.com/twillnet/twill/internal/frozen"
)

func TestTheFirstFormatOpens(t *testing.T) {
	frozen.State(t, "testdata/v1/host.json", fileVersion, Record{
		Boot:    "an earlier boot",
		Sysctls: []Sysctl{{Name: "net/ipv4/ip_forward", Was: "0", Set: "1"}, {Name: "net/ipv4/conf/all/accept_redirects", Was: "1", With: "net/ipv4/ip_forward"}},
		CNI:     []CNI{{ConfDir: "/etc/cni/net.d", BinDir: "/opt/cni/bin"}},
		Sockets: []string{"/var/run/wireguard/twill0.sock"}, Folders: []string{"/opt/cni"},
	})
	frozen.State(t, "testdata/v1/host-beside-flannel.json", fileVersion, Record{Boot: "an earlier boot", SharedIn: "/var/lib/cni/networks"})
	if r, err := Load("testdata/v1"); err != nil || len(r.CNI) != 1 || len(r.Sysctls) != 0 {
		t.Errorf("after a reboot, only the sysctls should be forgotten: %+v, %v", r, err)
	}
}
