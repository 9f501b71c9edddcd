package kubeconfig

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"

	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"

	"github.com/twillnet/twill/internal/kube/objects"
	"github.com/twillnet/twill/internal/statefile"
)

const maxSize = 4 << 20

// File is a kubeconfig, and one cluster in it that is to be changed.
type File struct {
	// Cluster is that cluster's name.
	Cluster string

	// Relative paths start from path, as they do for clients. target is where symbolic links lead.
	path, target string
	info         fs.FileInfo
	content      []byte
	config       *api.Config
}

// Open reads a kubeconfig, for the cluster of a context or else of the current one.
func Open(path, context string) (*File, error) {
	f := &File{path: path}
	var err error
	if f.target, err = filepath.EvalSymlinks(path); err == nil {
		f.content, f.info, err = read(f.target)
	}
	if err == nil {
		f.config, err = clientcmd.Load(f.content)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read the kubeconfig %s (%s): name one that kubectl can use", path, objects.WithoutSecrets(err))
	}
	if context = cmp.Or(context, f.config.CurrentContext); context == "" {
		return nil, fmt.Errorf("the kubeconfig has no current context: give --context one that it has (%s)", contextNames(f.config))
	}
	f.Cluster, err = clusterOf(f.config, context)
	return f, err
}

func read(path string) ([]byte, fs.FileInfo, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, nil, err
	}
	if !info.Mode().IsRegular() || info.Size() > maxSize {
		return nil, nil, fmt.Errorf("%s is not a plain file of up to %d MiB", path, maxSize>>20)
	}
	content, err := os.ReadFile(path)
	return content, info, err
}

// readNamed reads a file that the kubeconfig names.
func (f *File) readNamed(path string) ([]byte, error) {
	if !filepath.IsAbs(path) {
		path = filepath.Join(filepath.Dir(f.path), path)
	}
	content, _, err := read(path)
	return content, err
}

// A backup is the whole file as it was before one cluster was changed.
type backup struct {
	path    string
	content []byte
	config  *api.Config
}

func (f *File) backupPath(number int) string {
	path := fmt.Sprintf("%s.%.100s.twill-backup", f.target, url.QueryEscape(f.Cluster))
	if number > 1 {
		path += fmt.Sprint("-", number)
	}
	return path
}

// lastBackup returns the cluster's, which is zero if there is none, and where the next belongs.
func (f *File) lastBackup() (last backup, next string, err error) {
	for number := 1; ; number++ {
		next = f.backupPath(number)
		content, _, err := read(next)
		if errors.Is(err, fs.ErrNotExist) {
			return last, next, nil
		}
		if err != nil {
			return backup{}, "", fmt.Errorf("read the backup: %w", err)
		}
		// One that has been spoilt is passed over, and stays.
		if config, err := clientcmd.Load(content); err == nil && config.Clusters[f.Cluster] != nil {
			last = backup{next, content, config}
		}
	}
}

// replace refuses to undo what another program has written meanwhile.
func (f *File) replace(content []byte) error {
	if now, _, err := read(f.target); err != nil || !bytes.Equal(now, f.content) {
		return fmt.Errorf("another program has just changed %s: run the command again", f.path)
	}
	return f.write(f.target, content)
}

// write puts a file in place at once, with the kubeconfig's owner and mode. The draft has
// a name that nobody can foresee, since the folder may be another user's.
func (f *File) write(path string, content []byte) error {
	draft, err := os.CreateTemp(filepath.Dir(path), ".twill-*")
	if err == nil {
		defer os.Remove(draft.Name())
		_, err = draft.Write(content)
		err = errors.Join(err, copyOwner(draft, f.info), draft.Chmod(f.info.Mode().Perm()), draft.Sync(), draft.Close())
	}
	if err == nil {
		err = os.Rename(draft.Name(), path)
	}
	if err != nil {
		return fmt.Errorf("cannot write %s (%w): its folder must be writable, and have room", path, err)
	}
	return statefile.SyncDir(filepath.Dir(path))
}
