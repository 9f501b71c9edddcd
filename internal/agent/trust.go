package agent

import (
	"crypto/ed25519"
	"errors"
	"fmt"
	"io/fs"

	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/statefile"
)

// TrustCA makes a data directory's node take another CA for its cluster's. The caller must have locked
// the directory. The node keeps its keys, by which a server gives it a certificate at its next start.
func TrustCA(dataDir string, pin pki.Pin) (model.NodeName, error) {
	path := identityPath(stateDir(dataDir))
	id, err := statefile.Load[identity](path, identityFormat)
	switch {
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return "", err
	case id.cluster() == pki.Pin{}:
		return "", fmt.Errorf("no node has joined with the data directory %s: check --data-dir, or join with a token, which has the pin", dataDir)
	case len(id.Seed) != ed25519.SeedSize:
		return "", fmt.Errorf("%s is damaged (a key is cut short): restore it from a backup", path)
	case id.Pin == pin:
		return id.Name, nil
	}
	// The old certificate goes, since its epoch would make the new CA's servers seem to be from before a restore.
	applicant, err := pki.SelfSigned(ed25519.NewKeyFromSeed(id.Seed))
	if err != nil {
		return "", err
	}
	id.Pin, id.Certificate = pin, applicant.Certificate[0]
	return id.Name, statefile.Save(path, identityFormat, id)
}
