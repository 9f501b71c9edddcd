// Package hostlocal shares a node's block with the reference host-local plugin, by which flannel
// gives out addresses.
//
// The plugin holds an address by creating a file of that name, which fails if there is one. twill
// does the same, so neither can give out the other's, whichever the runtime calls for a pod.
package hostlocal

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/model"
)

// Dir has a folder for each network.
const Dir = "/var/lib/cni/networks"

// mark stands where the plugin writes a container's ID and interface.
const mark = "twill\r\neth0"

// Leases are the folders in which the plugin gives out a node's addresses.
type Leases struct{ folders []string }

// Open finds them in dir: flannel's usual one, and any other that has given out an address in blocks.
func Open(dir string, blocks []netip.Prefix) Leases {
	l := Leases{folders: []string{filepath.Join(dir, flannel.Network)}}
	cursors, _ := fs.Glob(os.DirFS(dir), "*/last_reserved_ip*") // the pattern is sound
	for _, cursor := range cursors {
		text, _ := os.ReadFile(filepath.Join(dir, cursor)) // one that cannot be read names no address
		last, _ := netip.ParseAddr(strings.TrimSpace(string(text)))
		if folder := filepath.Join(dir, filepath.Dir(cursor)); model.Covers(blocks, last) && !slices.Contains(l.folders, folder) {
			l.folders = append(l.folders, folder)
		}
	}
	return l
}

// Claim holds an address for twill. It reports false if the plugin has given it out.
func (l Leases) Claim(addr netip.Addr) (bool, error) {
	for _, folder := range l.folders {
		path := filepath.Join(folder, addr.String())
		if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
			if err := create(path); err != nil && !errors.Is(err, fs.ErrExist) {
				return false, fmt.Errorf("keep flannel from giving out %s too: %w", addr, err)
			}
		}
		if !isMark(path) {
			return false, nil
		}
	}
	return true, nil
}

// create links a whole file into place, as an empty one left by a crash would pass for the plugin's.
func create(path string) error {
	folder := filepath.Dir(path)
	draft := filepath.Join(folder, ".twill.tmp")
	if err := errors.Join(os.MkdirAll(folder, 0o755), os.WriteFile(draft, []byte(mark), 0o600)); err != nil {
		return err
	}
	return errors.Join(os.Link(draft, path), os.Remove(draft))
}

func isMark(path string) bool {
	content, _ := os.ReadFile(path) // what cannot be read is the plugin's
	return string(content) == mark
}

// each calls visit for every address that is held.
func (l Leases) each(visit func(addr netip.Addr, path string) error) error {
	var errs []error
	for _, folder := range l.folders {
		entries, err := os.ReadDir(folder)
		if !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
		for _, entry := range entries {
			if addr, err := netip.ParseAddr(entry.Name()); err == nil {
				errs = append(errs, visit(addr, filepath.Join(folder, entry.Name())))
			}
		}
	}
	return errors.Join(errs...)
}

// Theirs returns the addresses that the plugin has given out.
func (l Leases) Theirs() (addrs []netip.Addr, _ error) {
	err := l.each(func(addr netip.Addr, path string) error {
		if !isMark(path) {
			addrs = append(addrs, addr)
		}
		return nil
	})
	return addrs, err
}

// Keep leaves twill holding just these addresses, as far as the plugin has not given them out.
func (l Leases) Keep(addrs map[netip.Addr]bool) error {
	errs := []error{l.each(func(addr netip.Addr, path string) error {
		if !addrs[addr] && isMark(path) {
			return os.Remove(path)
		}
		return nil
	})}
	for addr := range addrs {
		claimed, err := l.Claim(addr)
		if err == nil && !claimed {
			err = fmt.Errorf("flannel has given %s to a pod too: recreate both", addr)
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// Remove deletes the folders, with any leases that the plugin has leaked.
func (l Leases) Remove() error {
	var errs []error
	for _, folder := range l.folders {
		errs = append(errs, os.RemoveAll(folder))
	}
	return errors.Join(errs...)
}

// Marks returns the files by which twill holds addresses, in all of dir's networks.
func Marks(dir string) (paths []string) {
	names, _ := fs.Glob(os.DirFS(dir), "*/*") // the pattern is sound
	for _, name := range names {
		if path := filepath.Join(dir, name); isMark(path) {
			paths = append(paths, path)
		}
	}
	return paths
}
