package kubeapi

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"

	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/kube/objects"
	"github.com/twillnet/twill/internal/model"
)

const (
	// SettingPrefix and a flag's name make the Node annotation that overrides it.
	SettingPrefix     = "twill.dev/"
	controlPlaneLabel = "node-role.kubernetes.io/control-plane"
	networkCondition  = "NetworkUnavailable"
	// These bound what a Node's annotations can add to its record and its session.
	maxSettings, maxSettingLen = 32, 1024
)

// Node is what twill needs of a Kubernetes Node.
type Node struct {
	Name    model.NodeName
	UID     string
	Created time.Time
	// PodCIDRs has IPv4 first.
	PodCIDRs           []netip.Prefix
	Internal, External []netip.Addr
	ExternalNames      []string
	ControlPlane       bool
	Windows            bool
	// Lost says that its kubelet has stopped reporting.
	Lost     bool
	Settings model.Settings
	Labels   model.Labels
	// Network is zero if the Node has no such condition.
	Network Condition
	Flannel flannel.Lease
}

// Condition is the Node's NetworkUnavailable.
type Condition struct {
	Unavailable     bool
	Reason, Message string
}

type nodeObject struct {
	Metadata metav1.ObjectMeta
	Spec     struct{ PodCIDRs []string }
	Status   struct {
		Addresses  []struct{ Type, Address string }
		Conditions []struct{ Type, Status, Reason, Message string }
	}
}

func (o nodeObject) plain() Node {
	meta := o.Metadata
	n := Node{Name: model.NodeName(meta.Name), UID: string(meta.UID), Created: meta.CreationTimestamp.Time, Windows: meta.Labels["kubernetes.io/os"] == "windows"}
	n.Labels, n.Flannel = meta.Labels, flannel.LeaseOf(meta.Annotations)
	_, n.ControlPlane = meta.Labels[controlPlaneLabel]
	n.PodCIDRs = model.ParsePrefixes(o.Spec.PodCIDRs...)
	for _, a := range o.Status.Addresses {
		switch addr, err := netip.ParseAddr(a.Address); {
		case a.Type == "ExternalDNS":
			n.ExternalNames = append(n.ExternalNames, a.Address)
		case err != nil || addr.Zone() != "":
		case a.Type == "InternalIP":
			n.Internal = append(n.Internal, addr.Unmap())
		case a.Type == "ExternalIP":
			n.External = append(n.External, addr.Unmap())
		}
	}
	for _, c := range o.Status.Conditions {
		n.Lost = n.Lost || c.Type == "Ready" && c.Status == "Unknown"
		if c.Type == networkCondition {
			n.Network = Condition{Unavailable: c.Status == "True", Reason: c.Reason, Message: c.Message}
		}
	}
	for _, key := range slices.Sorted(maps.Keys(meta.Annotations)) {
		if flag, ours := strings.CutPrefix(key, SettingPrefix); ours && len(n.Settings) < maxSettings {
			if n.Settings == nil {
				n.Settings = model.Settings{}
			}
			value := meta.Annotations[key]
			if len(value) > maxSettingLen {
				flag, value = flag+" (too long)", "" // which the agent then reports
			}
			n.Settings[flag] = value
		}
	}
	return n
}

// Node asks the API server itself, where a mirror's lag would do harm.
func (c *Client) Node(ctx context.Context, name model.NodeName) (_ Node, found bool, _ error) {
	object, err := objects.Get[nodeObject](ctx, c.api.Resource(core("nodes")), string(name))
	if apierrors.IsNotFound(err) {
		return Node{}, false, nil
	}
	if err != nil {
		return Node{}, false, fmt.Errorf("read the Node %s: %w", name, err)
	}
	return object.plain(), true, nil
}

// Mirror holds all the objects of one cluster-scoped kind, by name.
type Mirror[T any] = objects.Mirror[model.NodeName, T]

// MirrorNodes returns a mirror that calls changed when something of a Node has, and
// failed when it cannot follow them. The caller must Run it.
func (c *Client) MirrorNodes(changed func(), failed func(error)) *Mirror[Node] {
	return newMirror(c.api.Resource(core("nodes")), nodeObject.plain, changed, failed)
}

func newMirror[Object, T any](api dynamic.ResourceInterface, plain func(Object) T, changed func(), failed func(error)) *Mirror[T] {
	return objects.NewMirror[model.NodeName](api, "", plain, func(string) { changed() }, failed)
}
