package registry

import (
	"net/netip"
	"testing"
	"time"

	"github.com/twillnet/twill/internal/api/v1alpha1"
	"github.com/twillnet/twill/internal/frozen"
	"github.com/twillnet/twill/internal/ipam"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/store"
)

// The fixtures are named by their records' kinds, and have every field.
func TestEveryKindOfRecordOpens(t *testing.T) {
	addrs := func(text string) []netip.Addr { return []netip.Addr{netip.MustParseAddr(text)} }
	prefixes := func(text string) []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix(text)} }
	path := func(kind store.Kind, suffix string) string { return "testdata/v1/" + string(kind) + suffix + ".json" }
	blocks, when := prefixes("10.42.1.0/24"), frozen.Time
	node := Node{
		Name: "home", IdentityKey: fixtureKey(1), TunnelKey: model.Key{2}, ProbeKey: model.Key{3}, Token: "abcdef", Joined: when,
		Blocks: blocks, States: map[netip.Prefix]BlockState{blocks[0]: {Rank: model.Closed, Kept: model.KeptAsLast}}, Revision: 1<<63 + 1,
		Networks: []model.Network{{Link: "eth0", Prefix: prefixes("192.168.1.0/24")[0]}},
		Profile:  Profile{Version: "v1", Labels: model.Labels{"site": "attic"}, Relay: true, Windows: true},
		Kube: Kube{
			UID: "uid-1", Internal: addrs("192.168.1.10"), Settings: model.Settings{"mtu": "1300"}, Labels: model.Labels{"zone": "a"},
			PodCIDRs: prefixes("10.244.1.0/24"), NodeIPs: addrs("10.42.1.1"),
		},
		APIHosts: APIHosts{Seen: addrs("192.168.1.11"), Claimed: addrs("192.168.1.12")},
	}
	frozen.State(t, path(kindNode, ""), Format, node)
	frozen.State(t, path(kindDeparture, ""), Format, Departure{Node: node, Time: when})
	frozen.State(t, path(kindBan, ""), Format, ban{Name: "gone", Time: when})
	frozen.State(t, path(kindBlock, ""), Format, block{Prefix: blocks[0], Range: "spare", Owner: node.ID(), Since: when, Join: 1 << 63, Retaken: true})
	frozen.State(t, path(kindToken, ""), Format, Token{
		ID: "abcdef", Role: pki.RoleServer, SecretHash: []byte{1}, Secret: "secret", Description: "for tests only", Created: when, Expires: when.Add(time.Hour),
	})
	frozen.State(t, path(kindCluster, "-"+caName), Format, pki.StoredAuthority{Certificate: []byte{1}, Seed: []byte{2}, Epoch: 1767323045000})
	frozen.State(t, path(kindCluster, "-"+layoutName), Format, Layout{Services: prefixes("10.43.0.0/16"), Ranges: []ipam.Range{{
		Name: "spare", Pools: []ipam.RangePool{{Prefix: prefixes("10.42.0.0/16")[0], BlockBits: 24}}, Created: when, Terminating: true, UID: "uid-2",
		Selector: &v1alpha1.NodeSelector{Terms: []v1alpha1.SelectorTerm{{MatchFields: []v1alpha1.Requirement{{Key: "metadata.name", Operator: v1alpha1.In, Values: []string{"home"}}}}}},
	}}})
	frozen.State(t, path(kindServer, ""), Format, Server{Server: model.Server{Name: "cloud", Hosts: []string{"example.com"}, Port: 7350}, Version: "v1", Flags: Flags{
		Trust: model.Trust{Ranges: prefixes("192.168.1.0/24"), VXLANPort: 4789, VNI: 4096}, Follows: true, Policies: true, IsNode: true, CarriedPorts: []uint16{9100},
		APIServers: []model.HostPort{{Host: "10.0.0.5", Port: 6443}}, BalancedPorts: []model.BalancedPort{{Local: 7444, Remote: 9345}},
	}})
	frozen.State(t, path(kindAPI, "-"+endpointsName), Format, apiService{
		Addr: netip.MustParseAddrPort("10.43.0.1:443"), DNS: netip.MustParseAddrPort("10.43.0.10:53"),
		Endpoints: []endpoint{{Addr: netip.MustParseAddrPort("10.0.0.5:6443"), Left: when}},
	})
}

// In a cluster, a kind that moved between Records and Secrets would no longer be found.
func TestKindsStayWhereTheyAre(t *testing.T) {
	for kind, secret := range map[store.Kind]bool{"cluster": true, "token": true, "node": false, "block": false, "ban": false, "server": false, "api": false, "departure": false} {
		if IsSecret(kind) != secret {
			t.Errorf("IsSecret(%s) is no longer %v", kind, secret)
		}
	}
}
