package kubeapi

import (
	"context"
	"fmt"
	"net/netip"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"github.com/twillnet/twill/internal/kube/crds"
	"github.com/twillnet/twill/internal/kube/manifest"
	"github.com/twillnet/twill/internal/kube/objects"
	"github.com/twillnet/twill/internal/model"
)

// This file writes what people and agents read.

// DirectoryName is the ConfigMap in which the servers publish where they are.
const DirectoryName = "twill-servers"

var (
	twillNodes   = schema.GroupVersionResource{Group: "twill.dev", Version: "v1alpha1", Resource: "twillnodes"}
	definitions  = schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"}
	clusterRoles = schema.GroupVersionResource{Group: "rbac.authorization.k8s.io", Version: "v1", Resource: "clusterroles"}
)

// NodeStatus is the status of a TwillNode. Fields are only ever added.
type NodeStatus struct {
	// Server is the one that wrote it.
	Server    model.NodeName  `json:"server"`
	Connected bool            `json:"connected"`
	Ready     bool            `json:"ready"`
	Version   string          `json:"version,omitempty"`
	Engine    string          `json:"engine,omitempty"`
	NAT       model.NATKind   `json:"nat,omitempty"`
	Endpoint  netip.AddrPort  `json:"endpoint,omitzero"`
	Addresses []netip.Addr    `json:"addresses,omitempty"`
	Blocks    []netip.Prefix  `json:"blocks,omitempty"`
	Carried   []netip.Addr    `json:"carried,omitempty"`
	Direct    int             `json:"direct"`
	Relayed   int             `json:"relayed"`
	Down      int             `json:"down"`
	Problems  []string        `json:"problems,omitempty"`
	Migration model.Migration `json:"migration,omitzero"`
}

type twillNodeObject struct{ Status NodeStatus }

// MirrorStatuses is MirrorNodes for the TwillNodes.
func (c *Client) MirrorStatuses(changed func(), failed func(error)) *Mirror[NodeStatus] {
	return newMirror(c.api.Resource(twillNodes), func(o twillNodeObject) NodeStatus { return o.Status }, changed, failed)
}

// SetStatus writes a node's TwillNode, which goes when its Node does.
func (c *Client) SetStatus(ctx context.Context, node Node, status NodeStatus) error {
	owner := fields{"apiVersion": "v1", "kind": "Node", "name": node.Name, "uid": node.UID}
	return objects.Patch(ctx, c.api.Resource(twillNodes), string(node.Name), types.ApplyPatchType, fields{
		"apiVersion": "twill.dev/v1alpha1", "kind": "TwillNode", "status": status,
		"metadata": fields{"name": node.Name, "ownerReferences": []fields{owner}},
	})
}

// DeleteStatus removes a TwillNode, if it exists.
func (c *Client) DeleteStatus(ctx context.Context, name model.NodeName) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if err := c.api.Resource(twillNodes).Delete(ctx, string(name), metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}

// SetNetwork writes a Node's NetworkUnavailable condition.
func (c *Client) SetNetwork(ctx context.Context, node Node, to Condition) error {
	now := metav1.Now()
	condition := fields{"type": networkCondition, "status": "False", "reason": to.Reason, "message": to.Message, "lastHeartbeatTime": now}
	if to.Unavailable {
		condition["status"] = "True"
	}
	if node.Network == (Condition{}) || node.Network.Unavailable != to.Unavailable {
		condition["lastTransitionTime"] = now
	}
	return objects.Patch(ctx, c.api.Resource(core("nodes")), string(node.Name), types.StrategicMergePatchType,
		fields{"status": fields{"conditions": []fields{condition}}}, "status")
}

// Event is a change that matters.
type Event = objects.Event

// Tell records an Event on a Node.
func (c *Client) Tell(ctx context.Context, node Node, e Event) error {
	return objects.Tell(ctx, c.api, objects.Subject{APIVersion: "v1", Kind: "Node", Name: string(node.Name), UID: node.UID}, e)
}

// Publish makes the servers' ConfigMap hold a file, if it does not.
func (c *Client) Publish(ctx context.Context, file, content string) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	api := c.api.Resource(core("configmaps")).Namespace(c.namespace)
	object, err := api.Get(ctx, DirectoryName, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		metadata := fields{"name": DirectoryName, "labels": fields{"app.kubernetes.io/name": "twill"}}
		_, err = objects.Create(ctx, api, fields{"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": fields{file: content}})
	} else if err == nil {
		if have, _, _ := unstructured.NestedString(object.Object, "data", file); have != content {
			_ = unstructured.SetNestedField(object.Object, content, "data", file) // a later release may have further files
			_, err = api.Update(ctx, object, metav1.UpdateOptions{FieldManager: fieldManager})
		}
	}
	if err != nil {
		return fmt.Errorf("write the ConfigMap %s: %w", DirectoryName, err)
	}
	return nil
}

// InstallCRDs defines twill's custom resources, where no manifest has.
func (c *Client) InstallCRDs(ctx context.Context) error {
	if err := c.apply(ctx, definitions, crds.YAML()); err != nil {
		return fmt.Errorf("define twill's custom resources: %w", err)
	}
	return nil
}

// InstallDoctorRole is InstallCRDs for the role that lets a user create Inquiries.
func (c *Client) InstallDoctorRole(ctx context.Context) error {
	return c.apply(ctx, clusterRoles, manifest.DoctorRole())
}

func (c *Client) apply(ctx context.Context, resource schema.GroupVersionResource, documents string) error {
	for document := range strings.SplitSeq(documents, "\n---\n") {
		var object unstructured.Unstructured
		err := yaml.Unmarshal([]byte(document), &object.Object)
		if err == nil && object.GetName() != "" {
			err = objects.Patch(ctx, c.api.Resource(resource), object.GetName(), types.ApplyPatchType, object.Object)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
