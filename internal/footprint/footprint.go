// Package footprint remembers what twill changed on a host that it cannot tell
// from the host itself, so that uninstalling can undo it.
package footprint

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/twillnet/twill/internal/statefile"
)

// FileName is the record's name in the data directory. It is outside the agent's
// folder, which is removed to join anew.
const FileName = "host.json"

const fileVersion = 1

// Sysctl is a setting as it was before twill.
type Sysctl struct {
	// Name is the path below /proc/sys.
	Name string `json:"name"`
	Was  string `json:"was"`
	// Set is what twill wrote. It is empty for a setting that changes as a side effect of With.
	Set  string `json:"set,omitempty"`
	With string `json:"with,omitempty"`
}

// CNI is a place where the plugin was installed.
type CNI struct {
	ConfDir string `json:"confDir"`
	BinDir  string `json:"binDir"`
}

// Record is for one goroutine. Each change is noted in it before it is made.
type Record struct {
	// Boot is when Sysctls were noted. A reboot resets them, and voids the notes.
	Boot    string   `json:"boot"`
	Sysctls []Sysctl `json:"sysctls,omitempty"`
	CNI     []CNI    `json:"cni,omitempty"`
	// Sockets are outside the data directory, and stay if twill is killed.
	Sockets []string `json:"sockets,omitempty"`
	// Folders are those that twill made.
	Folders []string `json:"folders,omitempty"`
	// SharedIn is where twill keeps its pods' addresses from flannel, among host-local's leases.
	SharedIn string `json:"sharedIn,omitempty"`

	path string
}

// ErrDamaged comes with an empty record, which can be used.
var ErrDamaged = errors.New("the record of what twill changed on this host is damaged")

// Load reads a data directory's record, which is empty if there is none yet.
func Load(dataDir string) (*Record, error) {
	path := filepath.Join(dataDir, FileName)
	r, err := statefile.Load[Record](path, fileVersion)
	switch {
	case err == nil, errors.Is(err, fs.ErrNotExist):
		err = nil
	case errors.As(err, new(*statefile.NewerError)), errors.As(err, new(*fs.PathError)):
		return nil, err
	default:
		r, err = Record{}, fmt.Errorf("%w (%s)", ErrDamaged, path)
	}
	if boot := bootID(); boot != r.Boot {
		r.Boot, r.Sysctls = boot, nil
	}
	r.path = path
	return &r, err
}

// bootID is empty where all boots look alike, as on Windows, which has no sysctls to forget.
func bootID() string {
	if runtime.GOOS != "linux" {
		return ""
	}
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
}

// Sysctl returns the note on a setting, if there is one.
func (r *Record) Sysctl(name string) (Sysctl, bool) {
	if i := slices.IndexFunc(r.Sysctls, func(s Sysctl) bool { return s.Name == name }); i >= 0 {
		return r.Sysctls[i], true
	}
	return Sysctl{}, false
}

// NoteSysctls adds the settings that are not noted yet: the first value is the host's own.
func (r *Record) NoteSysctls(settings ...Sysctl) error {
	next := *r
	for _, s := range settings {
		if _, known := next.Sysctl(s.Name); !known {
			next.Sysctls = append(next.Sysctls, s)
		}
	}
	if len(next.Sysctls) == len(r.Sysctls) {
		return nil
	}
	return r.become(next)
}

// NoteCNI adds the plugin's folders, and those on the way to them that must be made.
func (r *Record) NoteCNI(confDir, binDir string) error {
	next := *r
	dirs := []string{confDir, binDir}
	for i := range dirs {
		dir, err := filepath.Abs(dirs[i])
		if err != nil {
			return err
		}
		for dirs[i] = dir; missing(dir) && !slices.Contains(next.Folders, dir); dir = filepath.Dir(dir) {
			next.Folders = append(next.Folders, dir)
		}
	}
	if place := (CNI{ConfDir: dirs[0], BinDir: dirs[1]}); !slices.Contains(r.CNI, place) {
		next.CNI = append(next.CNI, place)
	}
	if len(next.CNI) == len(r.CNI) && len(next.Folders) == len(r.Folders) {
		return nil
	}
	return r.become(next)
}

// NoteSocket adds one, by its whole path.
func (r *Record) NoteSocket(path string) error {
	if slices.Contains(r.Sockets, path) {
		return nil
	}
	next := *r
	next.Sockets = append(next.Sockets, path)
	return r.become(next)
}

// NoteSharing sets SharedIn.
func (r *Record) NoteSharing(dir string) error {
	if r.SharedIn == dir {
		return nil
	}
	next := *r
	next.SharedIn = dir
	return r.become(next)
}

func missing(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}

func (r *Record) become(next Record) error {
	if err := statefile.Save(r.path, fileVersion, next); err != nil {
		return fmt.Errorf("note what twill changes on this host: %w: the data directory must be writable and have free space", err)
	}
	*r = next
	return nil
}
