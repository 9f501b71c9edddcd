package migrate

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/twillnet/twill/internal/model"
)

// Plan says what the rest of the migration will do.
func Plan(f Facts) Report {
	r := newReport(f)
	if len(f.at(model.StageFinished)) > 0 && len(f.at(model.StageStandby))+len(f.at(model.StageSwitched)) == 0 {
		r.will("The migration is finished. Each node's cni0 goes with the last of flannel's pods on it.")
		return r.sealed()
	}
	ranges := r.checkCluster(f)
	r.warnOfChanges(f)
	if d, installed := f.twillDaemon(); !installed || !d.FromFlannel {
		r.planInstall(f, ranges)
	}
	if standby := f.at(model.StageStandby); len(standby) > 0 {
		r.willSwitch(f)
		r.Next = append(r.Next, "twill migrate switch "+string(standby[0])+"    # then the others, or --all")
	}
	r.willFinish()
	r.nextFinish(f)
	return r.sealed()
}

func (r *Report) planInstall(f Facts, ranges []netip.Prefix) {
	if len(f.names(func(n Node) bool { return n.ControlPlane })) == 0 {
		r.warn("no Node has the control-plane label: choose the nodes for twill's servers with --server-selector")
	}
	r.will("Installing changes no traffic. Each node joins with its spec.podCIDRs, and stands by while flannel serves it.")
	texts := make([]string, len(ranges))
	for i, prefix := range ranges {
		texts[i] = prefix.String()
	}
	r.Next = append(r.Next,
		"twill manifest --from-flannel --cluster-cidr "+strings.Join(texts, ",")+" --image IMAGE | kubectl apply -f -",
		"twill doctor --cluster    # probes twill's paths before anything takes them")
}

func (r *Report) willSwitch(f Facts) {
	r.will("Traffic between two switched nodes moves to twill, and all other stays with flannel. Running pods keep their addresses and connections.")
	if len(f.k3sWithFlannel()) > 0 {
		r.will("k3s has flannel start a node's new pods until it is restarted without it. Then twill starts them.")
	} else {
		r.will("twill starts a switched node's new pods, on addresses that flannel has not given out.")
	}
}

func (r *Report) willFinish() {
	r.will("The finish removes flannel's links, routes, rules, CNI config and Node annotations. A node's cni0 stays until the last pod has left it.")
}

func (r *Report) nextFinish(f Facts) {
	r.Next = append(append(r.Next, stopFlannel(f)...), "twill migrate finish")
}

func stopFlannel(f Facts) (lines []string) {
	for _, d := range f.Daemons {
		if d.Flannel {
			lines = append(lines, fmt.Sprintf("kubectl delete daemonset -n %s %s --cascade=foreground", d.Namespace, d.Name))
		}
	}
	if servers := f.k3sWithFlannel(); len(servers) > 0 {
		lines = append(lines, "# restart k3s with --flannel-backend=none on "+some(servers)+", and then restart it on every other node")
	}
	return lines
}

// chosen returns the named nodes or, with no name, all that are in a stage.
func chosen(f Facts, names []model.NodeName, from model.Stage) (nodes []Node, _ error) {
	if len(names) == 0 {
		names = f.at(from)
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		i, found := slices.BinarySearchFunc(f.Nodes, name, func(n Node, name model.NodeName) int { return strings.Compare(string(n.Name), string(name)) })
		if !found {
			return nil, fmt.Errorf("there is no Node %s: 'twill migrate plan' lists them", name)
		}
		nodes = append(nodes, f.Nodes[i])
	}
	return nodes, nil
}

// Switch judges giving nodes to twill: the named ones, or else all that stand by.
func Switch(f Facts, names []model.NodeName) (Report, error) {
	nodes, err := chosen(f, names, model.StageStandby)
	if err != nil {
		return Report{}, err
	}
	r := newReport(f)
	if d, installed := f.twillDaemon(); !installed || !d.FromFlannel {
		r.refuse(NotInstalled, "Install it as 'twill migrate plan' shows.", "twill does not run in this cluster with --from-flannel")
		return r.sealed(), nil
	}
	if len(f.at(model.StageStandby)) > 0 {
		r.checkCluster(f)
		r.warnOfChanges(f)
	}
	for _, n := range nodes {
		if !n.stage().HasFlannel() {
			r.refuse(WrongStage, "Leave it out.", "%s runs twill alone already", n.Name)
		} else if n.stage() == model.StageStandby {
			r.checkAgent(n, model.StageSwitched)
		}
		r.Moves = append(r.Moves, Move{Node: n.Name, To: model.StageSwitched})
	}
	r.willSwitch(f)
	rest := slices.DeleteFunc(f.at(model.StageStandby), func(name model.NodeName) bool {
		return slices.ContainsFunc(r.Moves, func(m Move) bool { return m.Node == name })
	})
	if len(rest) > 0 {
		r.Next = append(r.Next, "twill migrate switch "+string(rest[0]))
	} else {
		r.nextFinish(f)
	}
	return r.sealed(), nil
}

func (r *Report) checkAgent(n Node, to model.Stage) {
	cure := fmt.Sprintf("See 'twill doctor --node %s' and its agent's pod. To go on all the same: kubectl label node %[1]s %s=%s --overwrite", n.Name, model.StageLabel, to)
	switch a := n.Agent; {
	case a == nil || !a.Connected:
		r.refuse(AgentNotReady, cure, "the agent on %s has no session with a server", n.Name)
	case len(a.Problems) > 0 && to == model.StageSwitched:
		r.refuse(AgentNotReady, cure, "the agent on %s reports: %s", n.Name, a.Problems[0])
	case !a.Ready || !n.Reached(n.stage()):
		r.refuse(AgentNotReady, cure, "the agent on %s is not ready yet", n.Name)
	}
}

// Undo judges giving nodes back to flannel: the named ones, or else all that are switched.
func Undo(f Facts, names []model.NodeName) (Report, error) {
	nodes, err := chosen(f, names, model.StageSwitched)
	if err != nil {
		return Report{}, err
	}
	r := newReport(f)
	reinstall := fmt.Sprintf("Run 'kubectl label nodes --all %s=%s --overwrite', install flannel again, and then undo.", model.StageLabel, model.StageSwitched)
	if finished := f.at(model.StageFinished); len(finished) > 0 {
		r.refuse(WrongStage, reinstall, "flannel has been removed from %s", some(finished))
		return r.sealed(), nil
	}
	for _, n := range nodes {
		switch {
		case n.Flannel.Backend == "":
			r.refuse(NoFlannel, "Start flannel on it.", "%s has none of flannel's annotations", n.Name)
		case n.Agent != nil && !n.Agent.Connected:
			r.warn("the agent on %s is away, so its own routes stay twill's. If it does not come back, run there: ip link delete twill0; rm /etc/cni/net.d/05-twill.conflist", n.Name)
		}
		r.Moves = append(r.Moves, Move{Node: n.Name, To: model.StageStandby})
	}
	// WireGuard's link goes with flanneld, and any other with a reboot.
	if len(nodes) > 0 && len(r.Refusals) == 0 && !f.flannelRuns() {
		r.refuse(NoFlannel, fmt.Sprintf("Start flannel again first. If flanneld runs as a service: kubectl label node %s %s=%s --overwrite", nodes[0].Name, model.StageLabel, model.StageStandby),
			"no flannel DaemonSet or k3s server with flannel was found, so nothing may be there to take the traffic")
	}
	r.will("flannel carries the node's traffic again, and starts its new pods. The pods that twill has started keep their addresses and connections for as long as twill stays installed.")
	return r.sealed(), nil
}

// Finish judges removing what flannel has left.
func Finish(f Facts) Report {
	r := newReport(f)
	if standby := f.at(model.StageStandby); len(standby) > 0 {
		r.refuse(WrongStage, "Run 'twill migrate switch --all' first, or delete the Nodes that have gone.", "flannel still serves %s", some(standby))
	} else if len(f.at(model.StageSwitched))+len(f.at(model.StageFinished)) == 0 {
		r.refuse(NoFlannel, "Start with 'twill migrate plan'.", "no node has been switched from flannel")
	} else if stop := stopFlannel(f); len(stop) > 0 {
		r.refuse(FlannelStillRuns, "Stop it, which costs no traffic: "+strings.TrimPrefix(strings.Join(stop, "; "), "# "), "flannel still runs, and would put its rules back")
	} else if f.FlannelPods > 0 {
		r.refuse(FlannelStillRuns, "Wait for them, or delete those on nodes that have gone.", "%d of flanneld's pods have not ended", f.FlannelPods)
	}
	for _, n := range f.Nodes {
		if n.stage() == model.StageSwitched && len(r.Refusals) == 0 {
			r.checkAgent(n, model.StageFinished)
		}
		if n.stage() != "" {
			r.Moves = append(r.Moves, Move{Node: n.Name, To: model.StageFinished, Settings: n.Flannel.Flags(n.Settings)})
		}
	}
	if agents := f.names(func(n Node) bool { return n.K3s == nil && n.stage() == model.StageSwitched }); len(agents) > 0 && len(r.Refusals) == 0 && f.isK3s() {
		r.warn("a k3s agent runs flannel until it is restarted, and its Node does not show that: make sure that k3s was restarted on %s after the servers", some(agents))
	}
	r.willFinish()
	return r.sealed()
}
