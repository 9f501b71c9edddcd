package etcd

import (
	"testing"

	"go.etcd.io/etcd/api/v3/version"

	"github.com/twillnet/twill/internal/frozen"
)

func TestTheFirstFormatOpens(t *testing.T) {
	frozen.State(t, "testdata/v1/member.json", identityVersion, identity{Name: "twill-abcdef", Established: true, Invited: true, Removed: true})
}

// Once all members run a later minor version, etcd moves its files on, and the earlier one refuses them.
func TestEtcdCanBeRolledBack(t *testing.T) {
	if minor := version.Cluster(version.Version); minor != "3.7" {
		t.Errorf("etcd is now %s: make 'make test-upgrade' pass, or say in docs/upgrades.md that a roll-back takes a snapshot, and then change this test", minor)
	}
}
