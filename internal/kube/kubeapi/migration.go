package kubeapi

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/kube/objects"
	"github.com/twillnet/twill/internal/migrate"
	"github.com/twillnet/twill/internal/model"
)

// This file reads and steers a migration from flannel, with an administrator's rights.

var daemonSets = schema.GroupVersionResource{Group: "apps", Version: "v1", Resource: "daemonsets"}

// MigrationFacts fails for anything that it may not read, as a step is safe only if all is known.
func (c *Client) MigrationFacts(ctx context.Context) (f migrate.Facts, err error) {
	if f.Nodes, err = c.MigrationNodes(ctx); err != nil {
		return f, err
	}
	ranges, err := c.Ranges(ctx)
	if err != nil {
		return f, err
	}
	f.PodRanges, f.PodRangesSource, f.ServiceRanges = ranges.Pods.Prefixes, ranges.Pods.Source, ranges.Services.Prefixes
	policies, err := objects.List[struct{}](ctx, c.api.Resource(networkPolicies), "")
	if f.Policies = len(policies); err != nil {
		return f, fmt.Errorf("list the NetworkPolicies: %w", err)
	}
	for _, selector := range []string{"app=flannel", "k8s-app=flannel,app!=flannel"} {
		pods, err := objects.List[struct{}](ctx, c.api.Resource(core("pods")), selector)
		if f.FlannelPods += len(pods); err != nil {
			return f, fmt.Errorf("list flannel's pods: %w", err)
		}
	}
	return f, c.readDaemons(ctx, &f)
}

// MigrationNodes returns the Nodes, in order of name, with what their TwillNodes say.
func (c *Client) MigrationNodes(ctx context.Context) (nodes []migrate.Node, _ error) {
	found, err := objects.List[nodeObject](ctx, c.api.Resource(core("nodes")), "")
	if err != nil {
		return nil, fmt.Errorf("list the Nodes: %w", err)
	}
	statuses, err := objects.List[struct {
		Metadata struct{ Name model.NodeName }
		Status   NodeStatus
	}](ctx, c.api.Resource(twillNodes), "")
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("list the TwillNodes: %w", err)
	}
	agents := map[model.NodeName]*migrate.Agent{}
	for _, o := range statuses {
		agents[o.Metadata.Name] = &migrate.Agent{Connected: o.Status.Connected, Ready: o.Status.Ready, Problems: o.Status.Problems, Migration: o.Status.Migration}
	}
	for _, object := range found {
		n := object.plain()
		node := migrate.Node{
			Name: n.Name, PodCIDRs: n.PodCIDRs, Windows: n.Windows, ControlPlane: n.ControlPlane, Lost: n.Lost,
			Label: n.Labels[model.StageLabel], Flannel: n.Flannel, Settings: n.Settings, Agent: agents[n.Name],
		}
		if server, found := object.k3sServer(); found {
			node.K3s = &migrate.K3s{Flannel: !server.TurnsFlannelOff(), Policy: !server.Args.IsOn("--disable-network-policy")}
		}
		nodes = append(nodes, node)
	}
	slices.SortFunc(nodes, func(a, b migrate.Node) int { return cmp.Compare(a.Name, b.Name) })
	return nodes, nil
}

type daemonSetObject struct {
	Metadata metav1.ObjectMeta
	Spec     struct {
		Template struct {
			Spec struct {
				HostNetwork bool
				Containers  []struct {
					Image         string
					Command, Args []string
				}
				Volumes []struct{ ConfigMap struct{ Name string } }
			}
		}
	}
}

func (o daemonSetObject) plain() migrate.Daemon {
	d := migrate.Daemon{Namespace: o.Metadata.Namespace, Name: o.Metadata.Name}
	for _, container := range o.Spec.Template.Spec.Containers {
		words := model.CommandLine(slices.Concat(container.Command, container.Args))
		runs := func(program string) bool {
			return slices.ContainsFunc(words, func(word string) bool { return strings.Contains(word, program) })
		}
		switch {
		case slices.Contains(words, "--in-cluster") && o.Metadata.Labels["app.kubernetes.io/name"] == "twill":
			d.Twill, d.FromFlannel = true, words.IsOn("--from-flannel")
		case runs("flanneld") || runs("kube-subnet-mgr"):
			d.Flannel, d.Masquerades = true, runs("-ip-masq") && !runs("-ip-masq=false")
		case o.Spec.Template.Spec.HostNetwork && strings.Contains(container.Image, "calico"):
			d.Calico = true
		}
	}
	return d
}

func (c *Client) readDaemons(ctx context.Context, f *migrate.Facts) error {
	found, err := objects.List[daemonSetObject](ctx, c.api.Resource(daemonSets), "")
	if err != nil {
		return fmt.Errorf("list the DaemonSets: %w", err)
	}
	// Once its DaemonSet has gone, the ConfigMap is known only by its usual names.
	places := []types.NamespacedName{{Namespace: "kube-flannel", Name: "kube-flannel-cfg"}, {Namespace: "kube-system", Name: "kube-flannel-cfg"}}
	for _, object := range found {
		d := object.plain()
		if d.Flannel || d.Calico || d.Twill {
			f.Daemons = append(f.Daemons, d)
		}
		for _, volume := range object.Spec.Template.Spec.Volumes {
			if d.Flannel && volume.ConfigMap.Name != "" {
				places = slices.Insert(places, 0, types.NamespacedName{Namespace: d.Namespace, Name: volume.ConfigMap.Name})
			}
		}
	}
	for _, place := range places {
		config, err := objects.Get[configMap](ctx, c.api.Resource(core("configmaps")).Namespace(place.Namespace), place.Name)
		if err != nil && !apierrors.IsNotFound(err) {
			return fmt.Errorf("read the ConfigMap %s: %w", place, err)
		}
		if text, has := config.Data[flannel.NetConfName]; has {
			f.NetConf, f.NetConfSource = text, fmt.Sprintf("the %s of the ConfigMap %s", flannel.NetConfName, place)
			break
		}
	}
	return nil
}

// Move changes a Node in one step. The finish removes flannel's annotations, so that nothing takes the Node for flannel's again.
func (c *Client) Move(ctx context.Context, m migrate.Move) error {
	annotations := fields{}
	for flag, value := range m.Settings {
		annotations[SettingPrefix+flag] = value
	}
	if m.To == model.StageFinished {
		for _, key := range flannel.LeaseKeys() {
			annotations[key] = nil
		}
	}
	change := fields{"metadata": fields{"labels": fields{model.StageLabel: m.To}, "annotations": annotations}}
	if err := objects.Patch(ctx, c.api.Resource(core("nodes")), string(m.Node), types.MergePatchType, change); err != nil {
		return fmt.Errorf("label the Node %s: %w", m.Node, err)
	}
	return nil
}
