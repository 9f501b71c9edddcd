package server

import (
	"fmt"
	"strings"
	"testing"

	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/model"
)

func (c *cluster) checkFlannel(t *testing.T) {
	c.addNode(t, "old", "10.201.77.0/24", "")
	c.Kubectl(t, "annotate", "node", "old", flannel.Key+"kube-subnet-manager=true", flannel.Key+"backend-type=vxlan")
	f := c.open(t, "a")
	follow(t, f)
	links := []model.Network{{Link: "flannel.1", Prefix: prefixes("10.201.77.0/32")[0]}}
	if _, err := f.admitInCluster(t.Context(), machine("old"), links); !strings.Contains(fmt.Sprint(err), "twill migrate plan") {
		t.Errorf("a plain install gets %v", err)
	}

	flagged := &Server{config: Config{InCluster: true, FromFlannel: true}, registry: f.registry, follower: f}
	// The registry admits nobody before the follower's first pass.
	eventually(t, "it has joined", func() bool {
		_, err := flagged.admitInCluster(t.Context(), machine("old"), links)
		return err == nil
	})
	if nodes, _ := f.nodes(); f.stageOf(nodes["old"]) != model.StageStandby {
		t.Error("a server without the flag takes the node from flannel")
	}
}
