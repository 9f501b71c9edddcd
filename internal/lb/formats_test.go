package lb

import (
	"net/netip"
	"testing"

	"github.com/twillnet/twill/internal/balance"
	"github.com/twillnet/twill/internal/frozen"
	"github.com/twillnet/twill/internal/model"
)

func TestTheFirstFormatOpens(t *testing.T) {
	gone := model.HostPort{Host: "api.example.com", Port: 6443}
	frozen.State(t, "testdata/v1/backends.json", savedFormat, saved{
		Roster: balance.Roster{
			API: model.API{
				Servers: []model.APIServer{{HostPort: model.HostPort{Host: "10.0.0.5", Port: 6443}, Owner: 1, Via: []model.NodeID{2, 3}}},
				Ports:   []model.BalancedPort{{Local: 7444, Remote: 9345}},
				Service: netip.MustParseAddrPort("10.43.0.1:443"), DNS: netip.MustParseAddrPort("10.43.0.10:53"),
			},
			Former: []balance.Former{{APIServer: model.APIServer{HostPort: gone}, Left: frozen.Time}},
		},
		Unreached: []model.HostPort{gone},
	})
}
