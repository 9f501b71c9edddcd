package kubeapi

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/intstr"
	sloppy "k8s.io/utils/net"

	"github.com/twillnet/twill/internal/kube/objects"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/policy"
)

// This file reads NetworkPolicies, and the pods and namespaces that they select.

var networkPolicies = schema.GroupVersionResource{Group: "networking.k8s.io", Version: "v1", Resource: "networkpolicies"}

type policyObject struct {
	Metadata struct{ Namespace, Name string }
	Spec     struct {
		PodSelector     policy.Selector
		PolicyTypes     []policy.Direction
		Ingress, Egress []ruleObject
	}
}

type ruleObject struct {
	From, To []struct {
		PodSelector, NamespaceSelector *policy.Selector
		IPBlock                        *blockObject
	}
	Ports []struct {
		Protocol model.Protocol
		Port     intstr.IntOrString
		EndPort  uint16
	}
}

type blockObject struct {
	CIDR   string
	Except []string
}

// plain counts on the API server to have filled in policyTypes.
func (o policyObject) plain() *policy.Policy {
	p := &policy.Policy{Key: policy.Key(o.Metadata), Selector: o.Spec.PodSelector, Sides: map[policy.Direction][]policy.Rule{}}
	for _, direction := range o.Spec.PolicyTypes {
		p.Sides[direction] = nil
		for _, rule := range map[policy.Direction][]ruleObject{policy.Ingress: o.Spec.Ingress, policy.Egress: o.Spec.Egress}[direction] {
			p.Sides[direction] = append(p.Sides[direction], rule.plain())
		}
	}
	return p
}

func (o ruleObject) plain() (rule policy.Rule) {
	for _, given := range slices.Concat(o.From, o.To) {
		peer := policy.Peer{Pods: given.PodSelector, Namespaces: given.NamespaceSelector, Block: given.IPBlock.plain()}
		if peer.Namespaces != nil {
			peer.Pods = cmp.Or(peer.Pods, new(policy.Selector))
		}
		rule.Peers = append(rule.Peers, peer)
	}
	for _, p := range o.Ports {
		rule.Ports = append(rule.Ports, policy.Port{Protocol: cmp.Or(p.Protocol, model.TCP), Name: p.Port.StrVal, First: uint16(p.Port.IntVal), Last: p.EndPort})
	}
	return rule
}

// plain reads ranges as Kubernetes has always accepted them, such as 010.0.0.5/8. If one cannot be read, it allows nothing.
func (o *blockObject) plain() []netip.Prefix {
	if o == nil {
		return nil
	}
	var block netipx.IPSetBuilder
	for i, text := range append([]string{o.CIDR}, o.Except...) {
		_, network, err := sloppy.ParseCIDRSloppy(text)
		if err != nil {
			return nil
		}
		prefix, err := netip.ParsePrefix(network.String())
		if err != nil {
			return nil
		}
		if i == 0 {
			block.AddPrefix(prefix)
		} else {
			block.RemovePrefix(prefix)
		}
	}
	set, _ := block.IPSet() // every prefix is valid
	return set.Prefixes()
}

type containerObject struct {
	RestartPolicy string
	Ports         []struct {
		Name          string
		Protocol      model.Protocol
		ContainerPort uint16
	}
}

type memberObject struct {
	Metadata struct {
		Namespace, Name, UID string
		Labels               model.Labels
		Annotations          struct {
			MirrorOf string `json:"kubernetes.io/config.mirror"`
		}
	}
	Spec struct {
		NodeName                   model.NodeName
		HostNetwork                bool
		Containers, InitContainers []containerObject
	}
	Status struct {
		Phase  string
		PodIPs []struct{ IP netip.Addr }
	}
}

// plain is nil for a pod that has ended, whose addresses another may have.
func (o memberObject) plain() *policy.Pod {
	if o.Status.Phase == "Succeeded" || o.Status.Phase == "Failed" {
		return nil
	}
	meta := o.Metadata
	pod := &policy.Pod{
		Key: policy.Key{Namespace: meta.Namespace, Name: meta.Name}, UID: cmp.Or(meta.Annotations.MirrorOf, meta.UID),
		Node: o.Spec.NodeName, Labels: meta.Labels, HostNetwork: o.Spec.HostNetwork,
	}
	for _, entry := range o.Status.PodIPs {
		pod.Addrs = append(pod.Addrs, entry.IP.Unmap())
	}
	sidecars := slices.DeleteFunc(o.Spec.InitContainers, func(c containerObject) bool { return c.RestartPolicy != "Always" })
	for _, container := range slices.Concat(o.Spec.Containers, sidecars) {
		for _, p := range container.Ports {
			if p.Name != "" {
				pod.Ports = append(pod.Ports, policy.Port{Protocol: cmp.Or(p.Protocol, model.TCP), Name: p.Name, First: p.ContainerPort})
			}
		}
	}
	return pod
}

type namespaceObject struct{ Metadata struct{ Labels model.Labels } }

func (o namespaceObject) plain() model.Labels { return o.Metadata.Labels }

// Namespaced is a mirror of a kind that has namespaces.
type Namespaced[T any] = objects.Mirror[string, T]

// MirrorPolicies follows the NetworkPolicies. It calls changed with the namespace of each change.
func (c *Client) MirrorPolicies(changed func(string), failed func(error)) *Namespaced[*policy.Policy] {
	return objects.NewMirror[string](c.api.Resource(networkPolicies), "", policyObject.plain, changed, failed)
}

// MirrorPods is MirrorPolicies for pods.
func (c *Client) MirrorPods(changed func(string), failed func(error)) *Namespaced[*policy.Pod] {
	return objects.NewMirror[string](c.api.Resource(core("pods")), "", memberObject.plain, changed, failed)
}

// MirrorNamespaces follows their labels, which are all in the namespace "".
func (c *Client) MirrorNamespaces(changed func(string), failed func(error)) *Namespaced[model.Labels] {
	return objects.NewMirror[string](c.api.Resource(core("namespaces")), "", namespaceObject.plain, changed, failed)
}

// Policies asks the API server itself for a namespace's.
func (c *Client) Policies(ctx context.Context, namespace string) (policies []*policy.Policy, _ error) {
	list, err := objects.List[policyObject](ctx, c.api.Resource(networkPolicies).Namespace(namespace), "")
	if err != nil {
		return nil, fmt.Errorf("list the NetworkPolicies: %w", err)
	}
	for _, o := range list {
		policies = append(policies, o.plain())
	}
	return policies, nil
}

// Pod asks the API server itself. It returns nil if there is none, or it has ended.
func (c *Client) Pod(ctx context.Context, key policy.Key) (*policy.Pod, error) {
	object, err := objects.Get[memberObject](ctx, c.api.Resource(core("pods")).Namespace(key.Namespace), key.Name)
	if apierrors.IsNotFound(err) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("read the pod %v: %w", key, err)
	}
	return object.plain(), nil
}

// PodAt returns the pod that has an address for its own, or nil. Only a pod's first can be looked up, so it reads all.
func (c *Client) PodAt(ctx context.Context, addr netip.Addr) (*policy.Pod, error) {
	const page = 500
	for options := (metav1.ListOptions{Limit: page}); ; {
		request, cancel := context.WithTimeout(ctx, requestTimeout)
		list, err := c.api.Resource(core("pods")).List(request, options)
		cancel()
		if err != nil {
			return nil, fmt.Errorf("list the pods: %w", err)
		}
		for i := range list.Items {
			object, _ := objects.Decode[memberObject](&list.Items[i], nil) // a field of the wrong type is left out
			if pod := object.plain(); pod != nil && !pod.HostNetwork && slices.Contains(pod.Addrs, addr) {
				return pod, nil
			}
		}
		if options.Continue = list.GetContinue(); options.Continue == "" {
			return nil, nil
		}
	}
}

// NamespaceLabels asks the API server itself.
func (c *Client) NamespaceLabels(ctx context.Context, name string) (model.Labels, error) {
	object, err := objects.Get[namespaceObject](ctx, c.api.Resource(core("namespaces")), name)
	if err != nil {
		return nil, fmt.Errorf("read the namespace %s: %w", name, err)
	}
	return object.plain(), nil
}

// NodeAddresses returns those of each Node, and the mesh addresses that its TwillNode has.
func (c *Client) NodeAddresses(ctx context.Context) (nodes map[model.NodeName]Node, mesh map[model.NodeName][]netip.Addr, _ error) {
	list, err := objects.List[nodeObject](ctx, c.api.Resource(core("nodes")), "")
	if err != nil {
		return nil, nil, fmt.Errorf("list the Nodes: %w", err)
	}
	nodes, mesh = map[model.NodeName]Node{}, map[model.NodeName][]netip.Addr{}
	for _, o := range list {
		nodes[model.NodeName(o.Metadata.Name)] = o.plain()
	}
	statuses, err := objects.List[struct {
		Metadata struct{ Name model.NodeName }
		Status   NodeStatus
	}](ctx, c.api.Resource(twillNodes), "")
	for _, o := range statuses {
		mesh[o.Metadata.Name] = o.Status.Addresses
	}
	if apierrors.IsNotFound(err) {
		err = nil
	}
	return nodes, mesh, err
}
