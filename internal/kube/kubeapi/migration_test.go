package kubeapi

import (
	"strings"
	"testing"

	"github.com/twillnet/twill/internal/migrate"
)

func TestWhatAK3sServerRuns(t *testing.T) {
	for args, want := range map[string]migrate.K3s{
		"server": {Flannel: true, Policy: true},
		"server --flannel-backend none --disable-network-policy true":      {},
		"server --flannel-backend none --flannel-backend wireguard-native": {Flannel: true, Policy: true},
		"server --flannel-backend vxlan --flannel-backend=none":            {Policy: true},
	} {
		if got := *k3sOf(strings.Fields(args)); got != want {
			t.Errorf("%s: got %+v, want %+v", args, got, want)
		}
	}
}
