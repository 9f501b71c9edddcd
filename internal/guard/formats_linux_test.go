package guard

import (
	"log/slog"
	"net/netip"
	"reflect"
	"testing"

	"github.com/twillnet/twill/internal/frozen"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/policy"
)

func TestTheFirstFormatOpens(t *testing.T) {
	https := policy.Port{Protocol: model.TCP, Name: "https", First: 8443, Last: 8443}
	rules := &policy.Rules{
		InUse: true,
		Pods: map[policy.Key]*policy.LocalPod{{Namespace: "shop", Name: "db"}: {
			UID: "uid-1", Addrs: []netip.Addr{netip.MustParseAddr("10.42.1.2")}, Ports: []policy.Port{https}, Policies: []string{"web-only"},
		}},
		Policies: map[policy.Key]*policy.Resolved{{Namespace: "shop", Name: "web-only"}: {Sides: map[policy.Direction][]policy.Allow{
			policy.Ingress: {{Groups: []policy.GroupID{"web"}, Blocks: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}, Ports: []policy.Port{{Protocol: model.TCP, Name: "https"}}}},
			policy.Egress:  {{Anyone: true, Ports: []policy.Port{{Protocol: model.UDP, First: 53, Last: 54}, {Protocol: model.SCTP}}}},
		}}},
		Groups: map[policy.GroupID][]netip.AddrPort{"web": {netip.MustParseAddrPort("10.42.2.7:0")}},
	}
	frozen.State(t, "testdata/v1/policy.json", fileVersion, rules)
	if g, err := Open(Config{StateDir: "testdata/v1", Log: slog.New(slog.DiscardHandler)}); err != nil || !reflect.DeepEqual(g.rules, rules) {
		t.Errorf("it opens as %+v, %v", g, err)
	}
}
