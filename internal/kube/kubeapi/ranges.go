package kubeapi

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/yaml"

	"github.com/twillnet/twill/internal/k3s"
	"github.com/twillnet/twill/internal/kube/objects"
	"github.com/twillnet/twill/internal/model"
)

// Found is a range, and where it was read.
type Found struct {
	Prefixes []netip.Prefix
	Source   string
}

// or keeps the first source that has an answer.
func (f *Found) or(source string, texts ...string) {
	if prefixes := model.ParsePrefixes(texts...); len(f.Prefixes) == 0 && len(prefixes) > 0 {
		*f = Found{Prefixes: prefixes, Source: source}
	}
}

// Ranges is what a cluster tells of its use of addresses. Kubernetes has no API for
// the pod range, so each distribution's own place is read.
type Ranges struct {
	Pods, Services Found
	// PodCIDRs are those of all Nodes.
	PodCIDRs []netip.Prefix
}

var serviceCIDRs = schema.GroupVersionResource{Group: "networking.k8s.io", Version: "v1", Resource: "servicecidrs"}

type configMap struct{ Data map[string]string }

// Ranges fails only if a source that exists cannot be read just now.
func (c *Client) Ranges(ctx context.Context) (r Ranges, err error) {
	for _, read := range []func(context.Context, *Ranges) error{c.readServiceCIDRs, c.readControllerManager, c.readKubeadm, c.readNodes, c.readKubeProxy, c.readOwnService} {
		if err := read(ctx, &r); err != nil && !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err) {
			return r, fmt.Errorf("find the cluster's ranges: %w", err)
		}
	}
	return r, nil
}

// ServiceRanges returns those that the cluster lists, which before Kubernetes 1.33 may be none.
func (c *Client) ServiceRanges(ctx context.Context) []netip.Prefix {
	var r Ranges
	_ = c.readServiceCIDRs(ctx, &r) // the caller can do without
	return r.Services.Prefixes
}

func (c *Client) readServiceCIDRs(ctx context.Context, r *Ranges) error {
	objects, err := objects.List[struct{ Spec struct{ CIDRs []string } }](ctx, c.api.Resource(serviceCIDRs), "")
	var texts []string
	for _, o := range objects {
		texts = append(texts, o.Spec.CIDRs...)
	}
	r.Services.or("the ServiceCIDRs", texts...)
	return err
}

// readControllerManager serves kubeadm, RKE2 and Talos. A kubelet can show any static
// pod in kube-system, so only the control plane's count.
func (c *Client) readControllerManager(ctx context.Context, r *Ranges) error {
	const source = "the controller manager's flags"
	trusted, err := objects.List[nodeObject](ctx, c.api.Resource(core("nodes")), controlPlaneLabel)
	if err != nil {
		return err
	}
	for _, label := range []string{"component", "k8s-app"} {
		pods, err := objects.List[podObject](ctx, c.api.Resource(core("pods")).Namespace("kube-system"), label+"=kube-controller-manager")
		if err != nil {
			return err
		}
		for _, pod := range pods {
			if !slices.ContainsFunc(trusted, func(n nodeObject) bool { return n.Metadata.Name == string(pod.Spec.NodeName) }) {
				continue
			}
			for _, container := range pod.Spec.Containers {
				words := model.CommandLine(slices.Concat(container.Command, container.Args))
				r.Pods.or(source, words.Values("--cluster-cidr")...)
				r.Services.or(source, words.Values("--service-cluster-ip-range")...)
			}
		}
	}
	return nil
}

func (c *Client) readKubeadm(ctx context.Context, r *Ranges) error {
	found, err := objects.Get[configMap](ctx, c.api.Resource(core("configmaps")).Namespace("kube-system"), "kubeadm-config")
	var config struct {
		Networking struct{ PodSubnet, ServiceSubnet string }
	}
	_ = yaml.Unmarshal([]byte(found.Data["ClusterConfiguration"]), &config) // what cannot be read says nothing
	r.Pods.or("kubeadm's configuration", config.Networking.PodSubnet)
	r.Services.or("kubeadm's configuration", config.Networking.ServiceSubnet)
	return err
}

// k3sServer returns how one was started on this Node. A kubelet can write its own Node's
// annotations, so only the control plane's count.
func (o nodeObject) k3sServer() (_ k3s.Start, found bool) {
	_, trusted := o.Metadata.Labels[controlPlaneLabel]
	start := k3s.StartOf(o.Metadata.Annotations)
	return start, trusted && start.Program == "k3s"
}

// readNodes also serves k3s.
func (c *Client) readNodes(ctx context.Context, r *Ranges) error {
	nodes, err := objects.List[nodeObject](ctx, c.api.Resource(core("nodes")), "")
	for _, object := range nodes {
		node := object.plain()
		r.PodCIDRs = append(r.PodCIDRs, node.PodCIDRs...)
		if server, found := object.k3sServer(); found {
			r.Pods.or("k3s's flags", server.Args.Values("--cluster-cidr")...)
			if slices.ContainsFunc(node.PodCIDRs, k3s.DefaultPods.Overlaps) {
				r.Pods.or("k3s's default", k3s.DefaultPods.String())
			}
			r.Services.or("k3s's flags", server.Args.Values("--service-cidr")...)
		}
	}
	return err
}

// readKubeProxy serves k0s.
func (c *Client) readKubeProxy(ctx context.Context, r *Ranges) error {
	found, err := objects.Get[configMap](ctx, c.api.Resource(core("configmaps")).Namespace("kube-system"), "kube-proxy")
	var config struct{ ClusterCIDR string }
	_ = yaml.Unmarshal([]byte(found.Data["config.conf"]), &config) // what cannot be read says nothing
	r.Pods.or("kube-proxy's configuration", config.ClusterCIDR)
	return err
}

// readOwnService gives the least that is certain: the address of the API server's Service.
func (c *Client) readOwnService(ctx context.Context, r *Ranges) error {
	service, err := c.ServiceAddress(ctx)
	if addr := service.Addr(); addr.IsValid() {
		r.Services.or("the Service kubernetes, since nothing tells the whole range", netip.PrefixFrom(addr, addr.BitLen()).String())
	}
	return err
}
