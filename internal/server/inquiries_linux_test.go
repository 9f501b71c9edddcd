package server

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/kube/inquiries"
)

func (c *cluster) checkInquiry(t *testing.T) {
	c.addNode(t, "asked", "10.201.9.0/24", "")
	near, far := c.open(t, "near"), c.open(t, "far")
	follow(t, near)
	asked := join(t, near, "asked")
	_, _, _ = near.hub.watch(asked.ID(), func(error) {}, nil)
	eventually(t, "both know the node", func() bool { _, known := far.registry.Named("asked"); return known })

	aboutOne := admin.Question{Topic: admin.AboutStatus, Node: "asked"}
	for _, q := range []admin.Question{aboutOne, {Topic: admin.AboutCluster}} {
		if first, second := near.claimDelay(q), far.claimDelay(q); first != 0 || second == 0 {
			t.Errorf("for %+v they wait %v and %v", q, first, second)
		}
	}
	laptop := must(inquiries.NewClient(c.Config()))
	laptop.Patience = inquiries.Patience{Request: time.Minute, Claim: time.Minute, Answer: time.Minute}
	if _, err := laptop.Ask(t.Context(), aboutOne); !strings.Contains(fmt.Sprint(err), "asked: its twill is too old") { // this session takes no calls
		t.Errorf("got %v", err)
	}
	c.Kubectl(t, "delete", "node", "asked")
	eventually(t, "it has gone", func() bool { return len(near.registry.Nodes()) == 0 })
}

func (c *cluster) checkStranger(t *testing.T) {
	c.addNode(t, "stranger", "10.201.8.0/24", "")
	defer c.Kubectl(t, "delete", "node", "stranger")
	f := c.open(t, "near")
	follow(t, f)
	ask := func() *diagnose.Report {
		return must(f.Ask(t.Context(), admin.Question{Topic: admin.AboutCluster})).Report
	}

	if r := ask(); len(r.Findings) != 0 || !strings.Contains(fmt.Sprint(r.Unknown), "[stranger]") {
		t.Errorf("a new Node gives %+v", r)
	}
	if _, err := f.Ask(t.Context(), admin.Question{Topic: admin.AboutStatus, Node: "stranger"}); !strings.Contains(fmt.Sprint(err), "has not joined") {
		t.Errorf("asking it gives %v", err)
	}
	f.noteRefusal("stranger", errors.New("its LAN is in the way"))
	eventually(t, "it is a fault", func() bool { return len(ask().Findings) > 0 })
	if r := ask(); r.Findings[0].Code != diagnose.NotJoined || !strings.Contains(fmt.Sprint(r.Findings[0].Evidence), "stranger: its LAN is in the way") || len(r.Unknown) != 0 {
		t.Errorf("a refused Node gives %+v", r)
	}
}
