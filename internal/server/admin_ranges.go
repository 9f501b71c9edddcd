package server

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/api/v1alpha1"
	"github.com/twillnet/twill/internal/ipam"
	"github.com/twillnet/twill/internal/kube/kubeapi"
	"github.com/twillnet/twill/internal/wake"
)

// retireWait is long enough for nodes with no pods in a range to give it back.
const retireWait = 2 * time.Second

// ClusterCIDRs lists the pod ranges.
func (s *Server) ClusterCIDRs(context.Context) ([]v1alpha1.ClusterCIDR, error) {
	objects := s.registry.ClusterCIDRs()
	for i := range objects {
		objects[i].Status = objects[i].Status.WithCondition(nil, time.Time{})
	}
	return objects, nil
}

// cluster returns the client of the cluster that is the source of a range, or nil.
func (s *Server) cluster(name string) *kubeapi.Client {
	layout := s.registry.Layout()
	if i := layout.Find(name); i < 0 || layout.Ranges[i].UID == "" || s.follower == nil {
		return nil
	}
	return s.follower.client.Load()
}

// Apply accepts all of the objects, or none.
func (s *Server) Apply(ctx context.Context, objects []v1alpha1.ClusterCIDR) ([]admin.Applied, error) {
	layout := s.registry.Layout()
	var ranges []ipam.Range
	for _, o := range objects {
		name := o.Metadata.Name
		r, err := ipam.RangeOf(name, o.Spec)
		switch i := layout.Find(name); {
		case err != nil:
			return nil, fmt.Errorf("ClusterCIDR %.80s: %w", name, err)
		case slices.ContainsFunc(ranges, func(other ipam.Range) bool { return other.Name == name }):
			return nil, fmt.Errorf("ClusterCIDR %s is given twice: keep one, or rename the other", name)
		case i >= 0 && s.cluster(name) != nil && !reflect.DeepEqual(layout.Ranges[i].Selector, r.Selector):
			return nil, fmt.Errorf("ClusterCIDR %s follows its object in Kubernetes: change that with kubectl", name)
		}
		ranges = append(ranges, r)
	}
	networks, err := ownNetworks()
	if err != nil {
		return nil, err
	}
	outcomes, err := s.registry.ApplyRanges(ctx, ranges, append(hostNetworks(networks), s.addressesInUse()...))
	if err != nil {
		return nil, err
	}
	applied, now := []admin.Applied{}, s.registry.ClusterCIDRs()
	for i, r := range ranges {
		s.log.Info("range applied", "name", r.Name, "ranges", ipam.RangePrefixes(r), "result", outcomes[i])
		a := admin.Applied{Kind: v1alpha1.KindClusterCIDR, Name: r.Name, Result: string(outcomes[i])}
		if status, _ := statusOf(now, r.Name); status.State == v1alpha1.StateNoMatchingNodes {
			a.Warning = status.Message
		}
		applied = append(applied, a)
	}
	return applied, nil
}

func statusOf(objects []v1alpha1.ClusterCIDR, name string) (v1alpha1.ClusterCIDRStatus, bool) {
	for _, o := range objects {
		if o.Metadata.Name == name {
			return o.Status, true
		}
	}
	return v1alpha1.ClusterCIDRStatus{}, false
}

// DeleteClusterCIDR stops new pods from using a range, which goes with its last one.
func (s *Server) DeleteClusterCIDR(ctx context.Context, name string) (admin.Retirement, error) {
	if client := s.cluster(name); client != nil {
		if err := client.DeleteClusterCIDR(ctx, name); err != nil && !kubeapi.IsStale(err) {
			return admin.Retirement{}, fmt.Errorf("ClusterCIDR %s follows its object in Kubernetes, which cannot be deleted now: %w", name, err)
		}
	}
	if err := s.registry.RetireRange(ctx, name); err != nil {
		return admin.Retirement{}, err
	}
	s.log.Info("range deleted", "name", name)
	for start := time.Now(); ; wake.Sleep(ctx, 50*time.Millisecond, nil) {
		status, waits := statusOf(s.registry.ClusterCIDRs(), name)
		if !waits || time.Since(start) > retireWait || ctx.Err() != nil {
			return admin.Retirement{Name: name, Gone: !waits, Message: status.Message, Held: status.Held}, nil //nolint:nilerr // it is deleted, however long the caller waits
		}
	}
}
