package install

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/model"
)

// Needed returns the paths without which twill starts no pod.
func Needed(confDir, binDir string, stage model.Stage) []string {
	if confNameAt(stage) == "" {
		return nil
	}
	return []string{filepath.Join(confDir, confNameAt(stage)), filepath.Join(binDir, pluginName+programSuffix)}
}

// RemoveFlannel removes flannel's config.
func RemoveFlannel(confDir string) error {
	return removeConfigs(confDir, flannel.ConfName+".conflist", flannel.ConfName+".conf")
}

func removeConfigs(confDir string, names ...string) error {
	for _, name := range names {
		if err := os.Remove(filepath.Join(confDir, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// Files returns the paths that Install may have written. The config is first, so
// that when they are removed in order, the runtime stops calling the plugin before it goes.
func Files(confDir, binDir string) []string {
	paths := append([]string{filepath.Join(confDir, earlyConfName)}, Needed(confDir, binDir, "")...)
	if loopback := filepath.Join(binDir, "loopback"); missingOrOurs(loopback) {
		paths = append(paths, loopback)
	}
	return paths
}

// Socket returns the agent's socket as the config in confDir names it, or "".
func Socket(confDir string) string {
	var list struct{ Plugins []struct{ Socket string } }
	data, err := os.ReadFile(filepath.Join(confDir, confName))
	if err != nil || json.Unmarshal(data, &list) != nil || len(list.Plugins) == 0 {
		return ""
	}
	return list.Plugins[0].Socket
}
