// Package kubeapi is all that a twill server asks of Kubernetes and tells it, in plain
// types. It holds no policy.
package kubeapi

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/twillnet/twill/internal/kube/inquiries"
	"github.com/twillnet/twill/internal/kube/kubestore"
	"github.com/twillnet/twill/internal/kube/objects"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/store"
)

const (
	fieldManager   = objects.FieldManager
	requestTimeout = objects.RequestTimeout
)

func core(resource string) schema.GroupVersionResource {
	return schema.GroupVersionResource{Version: "v1", Resource: resource}
}

// Client is safe for concurrent use.
type Client struct {
	config *rest.Config
	api    dynamic.Interface
	// namespace is the server's own, in a cluster.
	namespace string
}

// New returns a client, without contacting the API server.
func New(config *rest.Config, namespace string) (*Client, error) {
	config, api, err := objects.Connect(config)
	if err != nil {
		return nil, err
	}
	return &Client{config: config, api: api, namespace: namespace}, nil
}

// FromKubeconfig returns a client for a file's current context.
func FromKubeconfig(path string) (*Client, error) {
	rules := &clientcmd.ClientConfigLoadingRules{ExplicitPath: path}
	loaded, err := rules.Load()
	if err != nil {
		return nil, errors.New(objects.WithoutSecrets(err))
	}
	config, err := clientcmd.NewDefaultClientConfig(*loaded, nil).ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return New(config, "")
}

// AsKubectl returns a client as kubectl would with these flags, and the namespace that it would use.
func AsKubectl(kubeconfig, context string) (*Client, string, error) {
	config, namespace, err := objects.LoadAsKubectl(kubeconfig, context)
	if err != nil {
		return nil, "", err
	}
	client, err := New(config, "")
	return client, namespace, err
}

// InCluster returns a client with the pod's service account. It reaches the API server
// by its Service, on this host or at one of others, whichever works, since kube-proxy
// may not run yet.
func InCluster(others []model.HostPort) (*Client, error) {
	config, err := rest.InClusterConfig()
	var namespace []byte
	if err == nil {
		namespace, err = os.ReadFile("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
	}
	if err != nil {
		return nil, fmt.Errorf("--in-cluster works only in a pod with a service account (%w): install with 'twill manifest', or use --kubeconfig", err)
	}
	ways := &ways{addresses: []string{strings.TrimPrefix(config.Host, "https://"), "127.0.0.1:6443"}}
	for _, other := range others {
		ways.addresses = append(ways.addresses, other.String())
	}
	if ways.check, err = verifier(config); err != nil {
		return nil, err
	}
	config.Dial = ways.dial
	return New(config, strings.TrimSpace(string(namespace)))
}

// Store returns twill's store in the server's namespace.
func (c *Client) Store(secret func(store.Kind) bool) (store.Store, error) {
	return kubestore.New(c.config, c.namespace, secret)
}

// AnswerInquiries has r answer the cluster's until ctx ends.
func (c *Client) AnswerInquiries(ctx context.Context, r inquiries.Responder) error {
	return r.Run(ctx, c.config)
}

// fields is a part of an object that is being written.
type fields = objects.Fields
