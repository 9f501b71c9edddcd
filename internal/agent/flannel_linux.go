package agent

import (
	"errors"
	"fmt"

	"github.com/twillnet/twill/internal/cni/install"
	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/hostlocal"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/pods"
	"github.com/twillnet/twill/internal/wake"
)

// This file takes a node over from flannel, and gives it back. It runs on the host's goroutine.

// shareWithFlannel keeps new pods off the addresses of flannel's, or closes the blocks if it cannot know them.
func (k *routedHost) shareWithFlannel(network *pods.Network) {
	var failure error
	if onBridge, bridged := k.host.Bridge(); bridged || k.want.Stage.HasFlannel() {
		network.SharedIn = hostlocal.Dir
		theirs, err := hostlocal.Open(hostlocal.Dir, k.want.Blocks).Theirs()
		err = errors.Join(err, k.agent.footprint.NoteSharing(hostlocal.Dir))
		// The bridge plugin makes a pod's link before it takes an address, so one pass proves nothing.
		unexplained := err == nil && onBridge > 0 && len(theirs) == 0
		if failure = err; unexplained && k.leasesMissed {
			failure = fmt.Errorf("%d pods are on %s, and %s has none of their leases: recreate them, or bind host-local's dataDir there", onBridge, flannel.Bridge, hostlocal.Dir)
		}
		if k.leasesMissed = unexplained; err != nil || unexplained {
			network.Blocks = nil
		}
	}
	k.agent.reporter(problemFlannelLeases, "cannot tell which addresses flannel has given out")(failure)
}

// followStage moves the CNI config once the host is as the stage needs it.
func (k *routedHost) followStage(stirred bool) {
	if !k.host.Usable() {
		return
	}
	before, now := k.agent.migration(), model.Migration{Stage: k.want.Stage}
	if now.Stage != before.Stage {
		k.syncPods() // flannel must know of twill's pods before it starts any again
		err := install.Install(k.agent.cniAt(now.Stage))
		if k.agent.reporter(problemStage, "cannot move the CNI config")(err); err != nil {
			return
		}
		k.agent.log.Info("the migration from flannel has moved", "stage", now.Stage)
		k.flannelGone, stirred = false, true
	}
	if now.Stage != model.StageFinished {
		k.agent.reporter(problemFlannel, "")(nil)
	} else if !k.flannelGone && stirred {
		k.removeFlannel()
	}
	if now.FlannelPods, _ = k.host.Bridge(); now != before {
		k.agent.state.migration.Store(&now)
		wake.Nudge(k.agent.loop.Load().uplinks.stale)
	}
}

func (k *routedHost) removeFlannel() {
	// The config goes first, so that no further pod lands on the bridge.
	err := install.RemoveFlannel(k.agent.config.CNI.ConfDir)
	if err == nil {
		removal, done, failure := k.host.RemoveFlannel()
		for _, item := range removal.Removed {
			k.agent.log.Info("removed what flannel left", "kind", item.Kind, "name", item.Name)
		}
		if err = failure; done {
			// Applying sees that the bridge has gone, and so ends the sharing.
			k.settle(k.host.Replan())
			err = errors.Join(err, hostlocal.Open(hostlocal.Dir, k.want.Blocks).Remove())
		}
		k.flannelGone = done && err == nil
	}
	k.agent.reporter(problemFlannel, "cannot remove all of flannel")(err)
}
