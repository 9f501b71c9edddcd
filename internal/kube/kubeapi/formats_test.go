package kubeapi

import (
	"net/netip"
	"testing"

	"github.com/twillnet/twill/internal/control"
	"github.com/twillnet/twill/internal/frozen"
	"github.com/twillnet/twill/internal/model"
)

func TestTheFirstTwillNodeOpens(t *testing.T) {
	frozen.JSON(t, "testdata/v1/twillnode-status.json", NodeStatus{
		Server: "cloud", Connected: true, Ready: true, Version: "v1", Engine: "kernel", NAT: model.NATHard, Endpoint: netip.MustParseAddrPort("203.0.113.7:7351"),
		Addresses: []netip.Addr{netip.MustParseAddr("10.42.1.1")}, Blocks: []netip.Prefix{netip.MustParsePrefix("10.42.1.0/24")},
		Carried: []netip.Addr{netip.MustParseAddr("192.168.1.10")}, Direct: 1, Relayed: 2, Down: 3, Problems: []string{"a problem"},
	})
}

// Pods of an earlier manifest mount that file, and only twill takes its finalizer off.
func TestNamesInClustersNeverChange(t *testing.T) {
	if got := DirectoryName + " " + control.DirectoryFile + " " + finalizer; got != "twill-servers servers.json twill.dev/blocks" {
		t.Errorf("they are %s", got)
	}
}
