package traverse

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/twillnet/twill/internal/model"
)

func TestARemovedServerIsAskedNoMore(t *testing.T) {
	now := time.Unix(1e9, 0)
	m := New(now, Config{Self: 1, Port: model.DefaultNodePort, Reach: func(_, _ netip.Addr) (model.Egress, bool) { return model.Egress{}, true }})
	stays, goes := netip.MustParseAddrPort("203.0.113.1:7350"), netip.MustParseAddrPort("203.0.113.2:7350")
	m.SetServer(now, Server{ID: 2, Observers: []netip.AddrPort{stays}})
	m.SetServer(now, Server{ID: 3, Observers: []netip.AddrPort{goes}})
	m.Drain()
	m.RemoveServer(now, 3)
	for m.Deadline().Sub(now) < time.Minute {
		m.Tick(m.Deadline())
	}
	var asked []netip.AddrPort
	for _, action := range m.Drain() {
		if request, ok := action.(SendSTUN); ok && !slices.Contains(asked, request.Path.Remote) {
			asked = append(asked, request.Path.Remote)
		}
	}
	if !slices.Equal(asked, []netip.AddrPort{stays}) {
		t.Errorf("it asks %v", asked)
	}
}
