// Package install puts the CNI plugin and its config where the container runtime looks for them.
package install

import (
	"bytes"
	"debug/buildinfo"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/privilege"
	"github.com/twillnet/twill/internal/statefile"
)

const (
	pluginName    = "twill-cni"
	pluginPackage = "github.com/twillnet/twill/cmd/twill-cni"
	confName      = "10-twill.conflist"
	// earlyConfName sorts before flannel's config, which its pod writes again at each start.
	earlyConfName = "05-twill.conflist"
)

// confNameAt is empty while flannel is to start the pods.
func confNameAt(stage model.Stage) string {
	switch stage {
	case model.StageStandby:
		return ""
	case model.StageSwitched:
		return earlyConfName
	}
	return confName
}

// Options says what to install, and where.
type Options struct {
	BinDir, ConfDir string
	// Socket is where the agent serves the plugin, as the container runtime sees it.
	Socket string
	// Chain holds the configs of the plugins that run after twill's.
	Chain []json.RawMessage
	// Overlay says that the node runs Windows, whose pods get their DNS settings from the plugin, and need no loopback.
	Overlay bool
	Stage   model.Stage
}

// A file is one thing to install.
type file struct {
	path string
	data []byte
	perm fs.FileMode
	flag string // the one that moves its folder
}

// Check reports what would stop Install. It changes nothing, not even for a
// moment: containerd reloads its config at every event in the config folder.
func Check(o Options) error {
	files, err := outdated(o)
	if err != nil {
		return err
	}
	for _, f := range files {
		if err := writable(filepath.Dir(f.path)); err != nil {
			return f.unwritable(err)
		}
	}
	return nil
}

// Install writes the files that are missing or out of date. Each is renamed
// into place, so a plugin that is running is not disturbed.
func Install(o Options) error {
	files, err := outdated(o)
	if err != nil {
		return err
	}
	for _, f := range files {
		err := os.MkdirAll(filepath.Dir(f.path), 0o755)
		if err == nil {
			err = statefile.Write(f.path, f.data, f.perm)
		}
		if err != nil {
			return f.unwritable(err)
		}
	}
	return removeConfigs(o.ConfDir, slices.DeleteFunc([]string{confName, earlyConfName}, func(name string) bool { return name == confNameAt(o.Stage) })...)
}

// ShadowedBy returns the path of a config in confDir that runtimes load instead
// of twill's, or "". That is right for Multus, and a fault if another network left it.
func ShadowedBy(confDir string, stage model.Stage) string {
	entries, _ := os.ReadDir(confDir) // sorted; an unreadable folder is Check's to report
	for _, entry := range entries {
		isConfig := slices.Contains([]string{".conf", ".conflist", ".json"}, filepath.Ext(entry.Name()))
		if isConfig && !entry.IsDir() && entry.Name() < confNameAt(stage) {
			return filepath.Join(confDir, entry.Name())
		}
	}
	return ""
}

// outdated returns the files to write. The config is last, because the runtime
// starts calling the plugins as soon as it appears.
func outdated(o Options) ([]file, error) {
	plugin, err := readPlugin()
	if err != nil {
		return nil, err
	}
	conf, err := conflist(o)
	if err != nil {
		return nil, err
	}
	files := []file{{filepath.Join(o.BinDir, pluginName+programSuffix), plugin, 0o755, "--cni-bin-dir"}}
	if loopback := filepath.Join(o.BinDir, "loopback"); !o.Overlay && missingOrOurs(loopback) {
		files = append(files, file{loopback, plugin, 0o755, "--cni-bin-dir"})
	}
	if name := confNameAt(o.Stage); name != "" {
		files = append(files, file{filepath.Join(o.ConfDir, name), conf, 0o644, "--cni-conf-dir"})
	}
	return slices.DeleteFunc(files, file.installed), nil
}

func readPlugin() ([]byte, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, fmt.Errorf("look for %s beside this program: %w", pluginName, err)
	}
	data, err := os.ReadFile(filepath.Join(filepath.Dir(self), pluginName+programSuffix))
	if errors.Is(err, fs.ErrNotExist) {
		path, lookErr := exec.LookPath(pluginName)
		if lookErr != nil {
			return nil, fmt.Errorf("%s is neither in %s nor on PATH: put it beside twill (`go build -o DIR ./cmd/...` builds both)", pluginName, filepath.Dir(self))
		}
		data, err = os.ReadFile(path)
	}
	if err != nil {
		return nil, fmt.Errorf("read the CNI plugin: %w: make it a readable file", err)
	}
	return data, nil
}

// missingOrOurs knows every release of twill-cni by the package path that Go
// stamps into a binary, so no record of past installs is needed.
func missingOrOurs(path string) bool {
	if _, err := os.Stat(path); err != nil {
		return errors.Is(err, fs.ErrNotExist)
	}
	info, err := buildinfo.ReadFile(path)
	return err == nil && info.Path == pluginPackage
}

func (f file) installed() bool {
	info, err := os.Stat(f.path)
	if err != nil || info.Mode()&modeBits != f.perm&modeBits || info.Size() != int64(len(f.data)) {
		return false
	}
	data, err := os.ReadFile(f.path)
	return err == nil && bytes.Equal(data, f.data)
}

func (f file) unwritable(err error) error {
	return fmt.Errorf("cannot write %s (%w): run as %s, or set %s to a writable folder that the container runtime also uses", f.path, err, privilege.Holder, f.flag)
}

// writable checks that dir can be written, or else created.
func writable(dir string) error {
	info, err := os.Stat(dir)
	switch parent := filepath.Dir(dir); {
	case errors.Is(err, fs.ErrNotExist) && parent != dir:
		return writable(parent)
	case err != nil:
		return err
	case !info.IsDir():
		return syscall.ENOTDIR
	}
	return mayWrite(dir)
}
