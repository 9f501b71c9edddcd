package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/registry"
	"github.com/twillnet/twill/internal/snapshot"
	"github.com/twillnet/twill/internal/statefile"
	"github.com/twillnet/twill/internal/store"
	"github.com/twillnet/twill/internal/store/etcd"
)

// Restore makes a data directory that of the only server of a snapshot's cluster. The caller must have
// locked it. nodePin is that of its agent's cluster, or zero. Any store that is there is set aside.
func Restore(ctx context.Context, dataDir, path string, nodePin pki.Pin, newCA bool) (admin.Restoration, error) {
	taken, err := snapshot.Load(path)
	if err != nil {
		return admin.Restoration{}, err
	}
	revival, err := registry.Revive(taken.Records, time.Now())
	if err != nil {
		return admin.Restoration{}, fmt.Errorf("%s cannot be restored: %w", path, err)
	}
	if nodePin != (pki.Pin{}) && nodePin != revival.Pin {
		return admin.Restoration{}, fmt.Errorf("this machine is a node of another cluster than the snapshot's: check the file, which must be from after any change of CA, or remove %s to leave that one", filepath.Join(dataDir, "agent"))
	}
	if newCA {
		if revival, err = revival.WithNewCA(); err != nil {
			return admin.Restoration{}, err
		}
	}
	old, _ := statefile.Load[self](selfPath(dataDir), registry.Format) // it may be what is damaged

	// The new store is built aside, so that a failure leaves the old one.
	draft := filepath.Join(serverDir(dataDir), "etcd.restoring")
	if err := cmp.Or(os.RemoveAll(draft), fill(ctx, draft, revival.Records)); err != nil {
		return admin.Restoration{}, errors.Join(err, os.RemoveAll(draft))
	}
	done := admin.Restoration{Taken: taken.Taken, Server: taken.Server, Nodes: revival.Nodes, Stale: taken.Stale, Pin: revival.Pin}
	if _, err := os.Stat(etcdDir(dataDir)); err == nil {
		done.SetAside = etcdDir(dataDir) + ".before-" + time.Now().UTC().Format("20060102T150405.000Z")
		if err := os.Rename(etcdDir(dataDir), done.SetAside); err != nil {
			return admin.Restoration{}, err
		}
	}
	// In this order, a crash leaves a server that refuses to start, rather than one that founds a cluster.
	if err := statefile.Save(selfPath(dataDir), registry.Format, self{Name: old.Name, Pin: revival.Pin, Restored: true}); err != nil {
		return admin.Restoration{}, err
	}
	return done, cmp.Or(os.Rename(draft, etcdDir(dataDir)), statefile.SyncDir(serverDir(dataDir)), statefile.SyncDir(dataDir))
}

func fill(ctx context.Context, dir string, records []store.Record) error {
	fresh, err := etcd.Open(ctx, etcd.Options{Dir: dir, Log: slog.New(slog.DiscardHandler)})
	if err != nil {
		return err
	}
	var writes errgroup.Group
	writes.SetLimit(256) // they then share the waits for the disk
	for _, record := range records {
		writes.Go(func() error { _, err := fresh.Put(ctx, record); return err })
	}
	return errors.Join(writes.Wait(), fresh.Close())
}

// makeWayForOwnNode deletes the lost machine whose name and place a restored server has taken.
func (s *Server) makeWayForOwnNode(ctx context.Context, name model.NodeName) error {
	if lost, found := s.registry.Named(name); !found || lost.Token != localTokenID || !s.currentSelf().Restored {
		return nil
	}
	s.log.Info("this machine takes the place of the snapshot's node of its name", "node", name)
	_, err := s.registry.Delete(ctx, name)
	return err
}
