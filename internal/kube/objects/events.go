package objects

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
)

// Event is a change that matters.
type Event struct {
	Warning         bool
	Reason, Message string
}

// Subject is what an Event is about.
type Subject struct{ APIVersion, Kind, Namespace, Name, UID string }

// Tell records an Event.
func Tell(ctx context.Context, api dynamic.Interface, of Subject, e Event) error {
	const maxName, maxMessage = 200, 1024
	kind, now := "Normal", time.Now().UTC().Format(time.RFC3339)
	if e.Warning {
		kind = "Warning"
	}
	events := api.Resource(schema.GroupVersionResource{Version: "v1", Resource: "events"})
	_, err := Create(ctx, events.Namespace(cmp.Or(of.Namespace, "default")), Fields{
		"apiVersion": "v1", "kind": "Event", "type": kind, "reason": e.Reason, "message": strings.ToValidUTF8(e.Message[:min(len(e.Message), maxMessage)], ""),
		"metadata":       Fields{"name": fmt.Sprintf("%s.%x", strings.TrimRight(of.Name[:min(len(of.Name), maxName)], ".-"), time.Now().UnixNano())},
		"involvedObject": Fields{"apiVersion": of.APIVersion, "kind": of.Kind, "namespace": of.Namespace, "name": of.Name, "uid": of.UID},
		"source":         Fields{"component": FieldManager}, "firstTimestamp": now, "lastTimestamp": now, "count": int64(1),
	})
	return err
}
