package plan

import (
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/twillnet/twill/internal/links"
	"github.com/twillnet/twill/internal/model"
)

func TestBothEndsOfAMigratingPairChooseTheSameCarrier(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		stages := rapid.SampledFrom([]model.Stage{"", model.StageStandby, model.StageSwitched, model.StageFinished})
		a, b := dualStackNode(1), dualStackNode(2)
		a.Stage, b.Stage = stages.Draw(t, "a"), stages.Draw(t, "b")
		a.Internal, b.Internal = []netip.Addr{netip.MustParseAddr("172.16.1.1")}, []netip.Addr{netip.MustParseAddr("172.16.2.1")}
		view := &model.View{Nodes: map[model.NodeID]model.Node{1: a, 2: b}}
		view.Ranges.Trust.Ranges = []netip.Prefix{netip.MustParsePrefix("192.168.1.0/24")}
		withFlannel := []model.Stage{model.StageStandby, model.StageSwitched}
		byFlannel := slices.Contains(withFlannel, a.Stage) && slices.Contains(withFlannel, b.Stage) && (a.Stage != model.StageSwitched || b.Stage != model.StageSwitched)
		for id, node := range view.Nodes {
			host := For(Input{Self: id, View: view, Offers: []links.Offer{offer("eth0", lanAddr(id).String(), 1500)}})
			if (len(host.Routes) == 0) != byFlannel || (len(host.Carried) == 0) != byFlannel {
				t.Errorf("node %v routes %v, and carries %v", id, host.Routes, host.Carried)
			}
			if (host.Trusted == nil) != slices.Contains(withFlannel, node.Stage) {
				t.Errorf("at %q, node %v trusts %+v", node.Stage, id, host.Trusted)
			}
		}
	})
}
