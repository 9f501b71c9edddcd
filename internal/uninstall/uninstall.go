// Package uninstall leaves a host as it was before twill.
package uninstall

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/cni/install"
	"github.com/twillnet/twill/internal/datadir"
	"github.com/twillnet/twill/internal/footprint"
	"github.com/twillnet/twill/internal/hostlocal"
	"github.com/twillnet/twill/internal/hostnet"
	"github.com/twillnet/twill/internal/localsock"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/podapi"
	"github.com/twillnet/twill/internal/snapshot"
)

// What the roles keep in a data directory.
const (
	agentDir  = "agent"
	serverDir = "server"
)

// Each file is named, since k3s and others have folders of these names too, and
// --data-dir may be a slip.
var (
	agentFiles = []string{agentDir + "/identity.json", agentDir + "/view.json", agentDir + "/leases.json", agentDir + "/settings.json", agentDir + "/uplinks.json", agentDir + "/backends.json", agentDir + "/policy.json", model.NodeEnvFile}
	tokenFiles = []string{datadir.TokenFile, datadir.ServerTokenFile}
	// storeMarks show that a store is twill's.
	storeMarks = []string{serverDir + "/server.json", serverDir + "/etcd/member.json"}
	storeFiles = []string{serverDir + "/etcd", serverDir + "/server.json"}
)

// Options says what to remove.
type Options struct {
	DataDir string
	// CNI is where to look besides the places in the data directory's record. Unless
	// CNIGiven, what is there is removed only if it belongs to this data directory.
	CNI      footprint.CNI
	CNIGiven bool
	// DeleteCluster also deletes a server's store.
	DeleteCluster bool
	// KeepState only undoes the changes to the host, so that a later twill is the same member.
	KeepState bool
}

// Report is what was done.
type Report struct {
	Removed []hostnet.Removed `json:"removed"`
	// KeptStore is the folder of a server's store, if it is still there.
	KeptStore string `json:"keptStore,omitempty"`
	// StillListed says that a cluster may still count this machine as a node.
	StillListed bool     `json:"stillListed"`
	Warnings    []string `json:"warnings,omitempty"`
}

// Run may be repeated. The record of what to undo goes only once all of it is undone.
func Run(o Options) (Report, error) {
	r := Report{Removed: []hostnet.Removed{}}
	if err := r.removeServices(); err != nil {
		return r, err
	}
	existed := exists(o.DataDir)
	dir, err := datadir.Open(o.DataDir)
	if err != nil {
		return r, err
	}
	release := dir.Close
	if err = r.undo(dir.Path, o); err == nil {
		release = dir.Vacate
	}
	if err = errors.Join(err, release()); err != nil {
		return r, fmt.Errorf("%w: then uninstall again", err)
	}
	if existed {
		r.removeIfEmpty(dir.Path)
	}
	return r, nil
}

func (r *Report) undo(dataDir string, o Options) error {
	record, err := footprint.Load(dataDir)
	if errors.Is(err, footprint.ErrDamaged) {
		r.Warnings = append(r.Warnings, err.Error()+", so the sysctls stay as they are until the next boot")
	} else if err != nil {
		return err
	}
	network, err := removeNetwork(record)
	r.Removed, r.Warnings = append(r.Removed, network.Removed...), append(r.Warnings, network.Warnings...)
	if err != nil {
		return err
	}

	places := record.CNI
	if o.CNIGiven || install.Socket(o.CNI.ConfDir) == filepath.Join(dataDir, podapi.SocketName) {
		places = append(places, o.CNI)
	}
	for _, place := range places {
		if err := r.remove(install.Files(place.ConfDir, place.BinDir)...); err != nil {
			return err
		}
	}
	if record.SharedIn != "" {
		if err := r.remove(hostlocal.Marks(record.SharedIn)...); err != nil {
			return err
		}
	}
	for _, path := range record.Sockets {
		if other, err := localsock.Dial(context.Background(), path); err == nil {
			_ = other.Close() // it has become another node's
		} else if err := r.remove(path); err != nil {
			return err
		}
	}
	// In reverse order, a folder comes before the one that holds it.
	for _, folder := range slices.Backward(slices.Sorted(slices.Values(record.Folders))) {
		r.removeIfEmpty(folder)
	}
	if o.KeepState {
		return r.remove(filepath.Join(dataDir, admin.SocketName), filepath.Join(dataDir, podapi.SocketName),
			filepath.Join(dataDir, model.NodeEnvFile), filepath.Join(dataDir, footprint.FileName))
	}
	return r.removeState(dataDir, o.DeleteCluster)
}

func (r *Report) removeState(dataDir string, deleteCluster bool) error {
	has := func(name string) bool { return exists(filepath.Join(dataDir, name)) }
	names, folders := slices.Concat([]string{admin.SocketName, podapi.SocketName}, agentFiles, serviceFiles(dataDir)), []string{agentDir}
	r.StillListed = len(r.Removed) > 0 || slices.ContainsFunc(agentFiles, has)
	switch {
	case !slices.ContainsFunc(storeMarks, has):
	case deleteCluster:
		// The tokens go first: once the store is gone, nothing says that they are twill's.
		names, folders, r.StillListed = slices.Concat(names, tokenFiles, r.storeCopies(dataDir), storeFiles), append(folders, snapshot.DefaultFolder, serverDir), false
	default:
		r.KeptStore = filepath.Join(dataDir, serverDir)
	}
	for _, name := range append(names, footprint.FileName) {
		if err := r.remove(filepath.Join(dataDir, name)); err != nil {
			return err
		}
	}
	for _, folder := range folders {
		r.removeIfEmpty(filepath.Join(dataDir, folder))
	}
	return nil
}

// storeCopies returns those that twill has made by itself. One that was asked for stays.
func (r *Report) storeCopies(dataDir string) []string {
	names, _ := fs.Glob(os.DirFS(dataDir), serverDir+"/etcd.*") // the pattern is sound
	entries, _ := snapshot.List(filepath.Join(dataDir, snapshot.DefaultFolder))
	for _, e := range entries {
		if e.Occasion == snapshot.Scheduled {
			names = append(names, filepath.Join(snapshot.DefaultFolder, filepath.Base(e.Path)))
		} else {
			r.Warnings = append(r.Warnings, e.Path+" stays, and holds the cluster's keys")
		}
	}
	return names
}

// remove also takes away the draft that a crash may have left of each path.
func (r *Report) remove(paths ...string) error {
	for _, path := range paths {
		dir, name := filepath.Split(path)
		for _, path := range []string{path, filepath.Join(dir, "."+name+".tmp")} {
			info, err := os.Lstat(path)
			if errors.Is(err, fs.ErrNotExist) {
				continue
			}
			if err == nil {
				err = os.RemoveAll(path)
			}
			if err != nil {
				return fmt.Errorf("%w: make its folder writable", err)
			}
			kind := "file"
			if info.IsDir() {
				kind = "folder"
			}
			r.Removed = append(r.Removed, hostnet.Removed{Kind: kind, Name: path})
		}
	}
	return nil
}

// removeIfEmpty leaves a link to a folder, which is the administrator's.
func (r *Report) removeIfEmpty(folder string) {
	if info, err := os.Lstat(folder); err == nil && info.IsDir() && os.Remove(folder) == nil {
		r.Removed = append(r.Removed, hostnet.Removed{Kind: "folder", Name: folder})
	}
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
