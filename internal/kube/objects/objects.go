// Package objects reads, writes and follows Kubernetes objects, as structs that name only the
// fields of interest. It keeps Kubernetes' own types, and their megabytes, out of the binary.
package objects

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/twillnet/twill/internal/version"
)

// What every request has.
const (
	FieldManager   = "twill"
	RequestTimeout = 15 * time.Second
)

// What goes wrong is reported by the callers, once and with a cure.
func init() { klog.SetSlogLogger(slog.New(slog.DiscardHandler)) }

// Connect returns a copy of config with twill's settings, and a client for it. It contacts nothing.
func Connect(config *rest.Config) (*rest.Config, dynamic.Interface, error) {
	config = rest.CopyConfig(config)
	config.UserAgent, config.QPS, config.WarningHandler = "twill/"+version.String(), -1, rest.NoWarnings{}
	api, err := dynamic.NewForConfig(config)
	if err != nil {
		return nil, nil, fmt.Errorf("make a client for the Kubernetes API: %w", err)
	}
	return config, api, nil
}

// Decode reads an object into a struct that names only the fields of interest.
func Decode[T any](object *unstructured.Unstructured, err error) (T, error) {
	var out T
	var data []byte
	if err == nil {
		data, err = object.MarshalJSON()
	}
	if err == nil {
		err = json.Unmarshal(data, &out)
	}
	return out, err
}

// Get reads one object.
func Get[T any](ctx context.Context, api dynamic.ResourceInterface, name string) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, RequestTimeout)
	defer cancel()
	return Decode[T](api.Get(ctx, name, metav1.GetOptions{}))
}

// List reads the objects that a label selector matches.
func List[T any](ctx context.Context, api dynamic.ResourceInterface, selector string) (items []T, err error) {
	ctx, cancel := context.WithTimeout(ctx, RequestTimeout)
	defer cancel()
	found, err := api.List(ctx, metav1.ListOptions{LabelSelector: selector})
	if err != nil {
		return nil, err
	}
	for i := range found.Items {
		item, err := Decode[T](&found.Items[i], nil)
		if err != nil {
			return nil, err
		}
		items = append(items, item)
	}
	return items, nil
}

// Fields is a part of an object that is being written.
type Fields = map[string]any

// Create fails if the object exists.
func Create(ctx context.Context, api dynamic.ResourceInterface, object Fields) (*unstructured.Unstructured, error) {
	ctx, cancel := context.WithTimeout(ctx, RequestTimeout)
	defer cancel()
	return api.Create(ctx, &unstructured.Unstructured{Object: object}, metav1.CreateOptions{FieldManager: FieldManager})
}

// Replace fails unless the object has the version that is stored.
func Replace(ctx context.Context, api dynamic.ResourceInterface, object Fields, subresource ...string) error {
	ctx, cancel := context.WithTimeout(ctx, RequestTimeout)
	defer cancel()
	_, err := api.Update(ctx, &unstructured.Unstructured{Object: object}, metav1.UpdateOptions{FieldManager: FieldManager}, subresource...)
	return err
}

// Patch takes over the fields that it applies.
func Patch(ctx context.Context, api dynamic.ResourceInterface, name string, kind types.PatchType, object Fields, subresource ...string) error {
	ctx, cancel := context.WithTimeout(ctx, RequestTimeout)
	defer cancel()
	data, err := json.Marshal(object)
	if err != nil {
		return err
	}
	options := metav1.PatchOptions{FieldManager: FieldManager}
	if kind == types.ApplyPatchType {
		options.Force = new(true)
	}
	_, err = api.Patch(ctx, name, kind, data, options, subresource...)
	return err
}
