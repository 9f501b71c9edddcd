package model

import "strings"

// StageLabel is the Node label that holds a Stage.
const StageLabel = "twill.dev/migration"

// Stage is how far a node has come from flannel. It is empty on one that never ran it.
type Stage string

// The stages, in order.
const (
	// StageStandby leaves the node's pods and traffic to flannel, and only accepts what twill brings.
	StageStandby Stage = "standby"
	// StageSwitched gives twill the new pods, and the traffic to other switched nodes.
	StageSwitched Stage = "switched"
	// StageFinished removes what flannel has left.
	StageFinished Stage = "finished"
)

// ParseStage returns the empty Stage for any other text.
func ParseStage(text string) Stage {
	switch stage := Stage(strings.ToLower(text)); stage {
	case StageStandby, StageSwitched, StageFinished:
		return stage
	}
	return ""
}

// HasFlannel reports whether flannel still works on a node in this stage.
func (s Stage) HasFlannel() bool { return s == StageStandby || s == StageSwitched }

// LeavesToFlannel reports whether flannel carries the traffic between nodes in two stages. As
// both accept it by either way, the ends of a pair need not learn of a change at the same time.
func (s Stage) LeavesToFlannel(peer Stage) bool {
	return s.HasFlannel() && peer.HasFlannel() && (s == StageStandby || peer == StageStandby)
}

// Migration is what a node has made of its Stage.
type Migration struct {
	Stage Stage `json:"stage,omitempty"`
	// FlannelPods counts the pods on flannel's bridge.
	FlannelPods int `json:"flannelPods,omitempty"`
}

// TrustOf returns the trust that holds for a node. Unencrypted paths wait until flannel has gone,
// since it may have their routes, their probe addresses and their VNI.
func (v *View) TrustOf(id NodeID) Trust {
	trust := v.Ranges.Trust
	if v.Nodes[id].Stage.HasFlannel() {
		trust.Ranges = nil
	}
	return trust
}
