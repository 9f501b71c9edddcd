// Package policy decides what NetworkPolicies allow. It does no I/O.
//
// On a server, an Index resolves selectors and a Feed tells one node the Rules of its pods. On the
// node, a Compiler turns those into Profiles for the kernel. Explain works from the objects alone.
package policy

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/twillnet/twill/internal/api/v1alpha1"
	"github.com/twillnet/twill/internal/model"
)

// This file has the objects of Kubernetes, as far as policies need them.

// Key names a pod or a policy.
type Key struct{ Namespace, Name string }

func (k Key) String() string { return k.Namespace + "/" + k.Name }

// Compare orders keys.
func (k Key) Compare(other Key) int {
	return cmp.Or(cmp.Compare(k.Namespace, other.Namespace), cmp.Compare(k.Name, other.Name))
}

// MarshalText is for JSON.
func (k Key) MarshalText() ([]byte, error) { return []byte(k.String()), nil }

// UnmarshalText is for JSON.
func (k *Key) UnmarshalText(text []byte) error {
	var found bool
	if k.Namespace, k.Name, found = strings.Cut(string(text), "/"); !found {
		return errors.New("a name has no namespace")
	}
	return nil
}

// Direction is as seen from the pod that a policy selects.
type Direction string

// The directions.
const (
	Ingress Direction = "Ingress"
	Egress  Direction = "Egress"
)

// Directions lists both, in the order in which a packet meets them.
var Directions = []Direction{Egress, Ingress}

// Pod is one that has not ended.
type Pod struct {
	Key
	// UID is the one that the kubelet knows it by, which for a static pod is not its mirror's.
	UID    string
	Node   model.NodeName
	Labels model.Labels
	Addrs  []netip.Addr
	// Policies know nothing of a pod on the host's network.
	HostNetwork bool
	Ports       []Port
}

// Port is a container's or a rule's. A rule's has a Name, or First to Last, or neither for all of a protocol.
type Port struct {
	Protocol model.Protocol `json:"protocol"`
	Name     string         `json:"name,omitempty"`
	First    uint16         `json:"first,omitempty"`
	Last     uint16         `json:"last,omitempty"`
}

// numbers returns the ranges that a rule's port means, at a destination with these container ports.
func (p Port) numbers(named []Port) (ranges []Port) {
	if p.Name == "" {
		return []Port{{Protocol: p.Protocol, First: p.First, Last: cmp.Or(p.Last, p.First, 65535)}}
	}
	for _, have := range named {
		if have.Name == p.Name && have.Protocol == p.Protocol {
			ranges = append(ranges, Port{Protocol: p.Protocol, First: have.First, Last: have.First})
		}
	}
	return ranges
}

// covers reports whether a rule's ports include one. With none it includes all, and every protocol.
func covers(ports []Port, protocol model.Protocol, number uint16, named []Port) bool {
	return len(ports) == 0 || slices.ContainsFunc(ports, func(p Port) bool {
		return p.Protocol == protocol && slices.ContainsFunc(p.numbers(named), func(r Port) bool { return r.First <= number && number <= r.Last })
	})
}

// Policy is a NetworkPolicy.
type Policy struct {
	Key
	Selector Selector
	// Sides has the directions in which it isolates its pods, each with what it lets through.
	Sides map[Direction][]Rule
}

// Rule allows any of its peers on any of its ports. With no peers, it allows anyone.
type Rule struct {
	Peers []Peer
	Ports []Port
}

// Peer is pods, or else addresses.
type Peer struct {
	// Pods is nil for a block. Namespaces is nil for the policy's own.
	Pods, Namespaces *Selector
	// Block is the ipBlock less its exceptions.
	Block []netip.Prefix
}

// Selector is a label selector. The zero Selector matches everything.
type Selector struct {
	MatchLabels      model.Labels           `json:"matchLabels,omitempty"`
	MatchExpressions []v1alpha1.Requirement `json:"matchExpressions,omitempty"`
}

// Matches reads it as Kubernetes does.
func (s Selector) Matches(labels model.Labels) bool {
	for key, want := range s.MatchLabels {
		if value, has := labels[key]; !has || value != want {
			return false
		}
	}
	return !slices.ContainsFunc(s.MatchExpressions, func(r v1alpha1.Requirement) bool {
		value, has := labels[r.Key]
		return !r.Admits(value, has)
	})
}

// selects reports whether a peer of a policy in the namespace home is a pod, whose own namespace has these labels.
func (p Peer) selects(home string, pod *Pod, namespace model.Labels) bool {
	inScope := p.Namespaces == nil && pod.Namespace == home || p.Namespaces != nil && p.Namespaces.Matches(namespace)
	return inScope && p.Pods != nil && p.Pods.Matches(pod.Labels)
}
