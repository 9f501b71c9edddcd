package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/agent"
	"github.com/twillnet/twill/internal/datadir"
	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/server"
	"github.com/twillnet/twill/internal/snapshot"
)

func addSnapshotDirFlag(flags *pflag.FlagSet, dir *string) {
	flags.Var(single(dir, "dir", parsePath), "snapshot-dir", "where snapshots are kept (default: \""+snapshot.DefaultFolder+"\" in the data directory)")
}

func addScheduleFlags(flags *pflag.FlagSet, s *server.Schedule) {
	s.Interval, s.Keep = 6*time.Hour, 12
	addSnapshotDirFlag(flags, &s.Dir)
	flags.Var(single(&s.Interval, "duration", parseSnapshotInterval), "snapshot-interval", "how often a snapshot is taken; 0 for never")
	flags.Var(single(&s.Keep, "count", parseSnapshotCount), "snapshot-keep", "how many of the scheduled snapshots are kept")
}

func parseSnapshotInterval(text string) (time.Duration, error) {
	d, err := parseDuration(text)
	if err == nil && d > 0 && d < time.Second {
		err = errors.New("too short: give at least 1s, or 0 for no snapshots")
	}
	return d, err
}

func parseSnapshotCount(text string) (int, error) {
	count, err := strconv.ParseUint(text, 10, 16)
	if err != nil || count == 0 {
		return 0, errors.New("not a count: give a number from 1 to 65535, or turn snapshots off with --snapshot-interval 0")
	}
	return int(count), nil
}

func newSnapshotCommand(g *globals) *cobra.Command {
	return group("snapshot", "Back the servers' store up, and restore it", newSnapshotSaveCommand(g), newSnapshotListCommand(g), newSnapshotRestoreCommand(g))
}

func newSnapshotSaveCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{Use: "save [FILE]", Short: "Take a snapshot now, by default beside the scheduled ones (on a server)", Args: takes(0, 1)}
	return reporting(cmd,
		func(ctx context.Context, args []string) (admin.Snapshot, error) {
			taken, err := g.client().SaveSnapshot(ctx, len(args) == 0)
			if err != nil || len(args) == 0 {
				return taken, err
			}
			content := taken.Content
			taken.Path, taken.Content = args[0], nil
			return taken, snapshot.Write(taken.Path, content)
		},
		func(p *printer, s admin.Snapshot) {
			p.line("Saved %s. It holds the cluster's keys, so keep it secret.", s.Path)
			if s.Stale {
				p.warn("there is no quorum, so this is only this server's copy: another may have later changes")
			}
		})
}

func newSnapshotListCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{Use: "list", Aliases: []string{"ls"}, Short: "List the snapshots on this machine, the oldest first", Args: takes(0, 0)}
	var dir string
	addSnapshotDirFlag(cmd.Flags(), &dir)
	return reporting(cmd,
		func(context.Context, []string) ([]snapshot.Entry, error) {
			if _, err := os.Stat(dir); dir != "" && err != nil {
				return nil, fmt.Errorf("%w: check --snapshot-dir", err)
			}
			return snapshot.List(cmp.Or(dir, filepath.Join(g.dataDir, snapshot.DefaultFolder)))
		},
		func(p *printer, entries []snapshot.Entry) {
			p.row("TAKEN", "OCCASION", "SERVER", "BYTES", "FILE")
			for _, e := range entries {
				p.row(timestamp(e.Taken), string(e.Occasion), string(e.Server), strconv.FormatInt(e.Bytes, 10), e.Path)
			}
		})
}

func newSnapshotRestoreCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{Use: "restore FILE", Short: "Make this machine the only server of a snapshot's cluster; stop twill first", Args: takes(1, 1)}
	var newCA bool
	cmd.Flags().BoolVar(&newCA, "new-ca", false, "also replace the CA and all tokens, as after a leak; every other node then needs 'twill trust-ca'")
	return reporting(cmd,
		func(ctx context.Context, args []string) (admin.Restoration, error) {
			dir, err := datadir.Open(g.dataDir)
			if err != nil {
				return admin.Restoration{}, err
			}
			defer dir.Close()
			pin, err := agent.ClusterOf(dir.Path)
			if err != nil {
				return admin.Restoration{}, err
			}
			done, err := server.Restore(ctx, dir.Path, args[0], pin, newCA)
			if err != nil || pin == (pki.Pin{}) {
				return done, err
			}
			if _, err := agent.TrustCA(dir.Path, done.Pin); err != nil {
				return done, fmt.Errorf("the cluster is restored, but this node has not taken its CA (%w): run 'twill trust-ca %s'", err, done.Pin)
			}
			return done, nil
		},
		func(p *printer, r admin.Restoration) {
			p.line("Restored the cluster as %s had it at %s, with %d nodes.", r.Server, timestamp(r.Taken), r.Nodes)
			if r.SetAside != "" {
				p.line("The store that was here is now %s.", r.SetAside)
			}
			p.line("Stop any other server of the cluster, and run 'twill server' here. The others can then join it anew, without their folder \"server\".")
			if newCA {
				p.line("The CA and the tokens are new. On every other node, stop twill, run this, and start it without its old token:")
				p.line("  twill trust-ca %s", r.Pin)
			}
			if r.Stale {
				p.warn("%s had no quorum then, so another server's snapshot may have later changes", r.Server)
			}
		})
}
