package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/twillnet/twill/internal/api/v1alpha1"
	"github.com/twillnet/twill/internal/ipam"
	"github.com/twillnet/twill/internal/kube/kubeapi"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/registry"
)

// This file keeps the ranges and the cluster's ClusterCIDRs alike.
//
// A range is retired only when its object is seen to be deleted. One whose object has
// merely vanished, as in a cluster that is built anew, has pods in it, and gets another.

func (f *follower) followRanges(ctx context.Context, client *kubeapi.Client, mirror *kubeapi.Mirror[kubeapi.ClusterCIDR]) error {
	objects, known := mirror.All()
	if _, haveNodes := f.nodes(); !known || !haveNodes {
		return nil
	}
	var errs []error
	note := func(name string, err error) {
		if err != nil && !kubeapi.IsStale(err) {
			errs = append(errs, fmt.Errorf("the ClusterCIDR %s: %w", name, err))
		}
	}
	// Of two that collide, the older is accepted.
	oldestFirst := slices.SortedFunc(maps.Values(objects), func(a, b kubeapi.ClusterCIDR) int {
		return cmp.Or(a.Created.Compare(b.Created), cmp.Compare(a.Name, b.Name))
	})
	refusals := map[string]error{}
	for _, o := range oldestFirst {
		err := f.followRange(ctx, client, o)
		if errors.As(err, new(*registry.Refusal)) {
			refusals[o.Name] = err
		} else {
			note(o.Name, err)
		}
	}
	accepted := map[string]v1alpha1.ClusterCIDRStatus{}
	for _, r := range f.registry.ClusterCIDRs() {
		accepted[r.Metadata.Name] = r.Status
		if _, exists := objects[model.NodeName(r.Metadata.Name)]; !exists && r.Status.State != v1alpha1.StateTerminating {
			note(r.Metadata.Name, f.export(ctx, client, r.Metadata.Name))
		}
	}
	for _, o := range oldestFirst {
		status, isAccepted := accepted[o.Name]
		if err := refusals[o.Name]; err != nil {
			status, isAccepted = v1alpha1.ClusterCIDRStatus{State: v1alpha1.StateRefused, Message: strings.TrimPrefix(err.Error(), "ClusterCIDR "+o.Name+": ")}, true
		}
		if isAccepted {
			note(o.Name, reportRange(ctx, client, o, status))
		}
	}
	return errors.Join(errs...)
}

// followRange takes one step. Each write to the object brings another pass.
func (f *follower) followRange(ctx context.Context, client *kubeapi.Client, o kubeapi.ClusterCIDR) error {
	layout := f.registry.Layout()
	var have ipam.Range
	if i := layout.Find(o.Name); i >= 0 {
		have = layout.Ranges[i]
	}
	if o.Deleted {
		return f.retire(ctx, client, o, have)
	}
	want, err := ipam.RangeOf(o.Name, o.Spec)
	// The default range may have come from Kubernetes itself, with no addresses to check.
	if isPlaceholder := have.Name == ipam.DefaultRangeName && o.Spec == (v1alpha1.ClusterCIDRSpec{}); isPlaceholder {
		want, err = have, nil
	}
	switch want.UID = o.UID; {
	case err != nil:
		return registry.Refuse(registry.ReasonInvalid, "%v", err)
	case !o.IsHeld():
		return client.Hold(ctx, o, true)
	case have.UID == o.UID && reflect.DeepEqual(have.Selector, want.Selector):
		return nil
	}
	if have.Name == "" {
		if err := f.checkNewRange(want.Name); err != nil {
			return err
		}
	}
	reserved := f.addressesInUse()
	if err := f.registry.CheckRange(want, reserved); err != nil {
		return err
	}
	// A mirror that lags must not bring back what has been deleted.
	if current, err := client.IsCurrent(ctx, o); !current {
		return err
	}
	_, err = f.registry.ApplyRanges(ctx, []ipam.Range{want}, reserved)
	return err
}

func (f *follower) retire(ctx context.Context, client *kubeapi.Client, o kubeapi.ClusterCIDR, have ipam.Range) error {
	switch {
	case have.UID == o.UID && !have.Terminating:
		return f.registry.RetireRange(ctx, o.Name)
	case have.UID == o.UID || !o.IsHeld():
		return nil
	}
	// Another server may have accepted it a moment ago.
	layout, err := f.registry.FreshLayout(ctx)
	if i := layout.Find(o.Name); err != nil || i >= 0 && layout.Ranges[i].UID == o.UID {
		return err
	}
	return client.Hold(ctx, o, false)
}

func (f *follower) export(ctx context.Context, client *kubeapi.Client, name string) error {
	layout, err := f.registry.FreshLayout(ctx)
	if i := layout.Find(name); i >= 0 && !layout.Ranges[i].Terminating {
		return client.CreateClusterCIDR(ctx, name, layout.Ranges[i].Spec())
	}
	return err
}

func reportRange(ctx context.Context, client *kubeapi.Client, o kubeapi.ClusterCIDR, status v1alpha1.ClusterCIDRStatus) error {
	status = status.WithCondition(o.Status.Conditions, time.Now())
	if reflect.DeepEqual(status, o.Status) {
		return nil
	}
	var event kubeapi.Event
	if status.State != o.Status.State {
		isFault := slices.Contains([]v1alpha1.State{v1alpha1.StateRefused, v1alpha1.StateFull, v1alpha1.StateNoMatchingNodes}, status.State)
		event = kubeapi.Event{Warning: isFault, Reason: string(status.State), Message: status.Message}
	}
	return client.SetClusterCIDRStatus(ctx, o, status, event)
}
