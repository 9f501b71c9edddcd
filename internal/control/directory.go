package control

import (
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/pki"
)

// DirectoryFile is the key of the Directory in its ConfigMap, and so its name in an agent's pod.
const DirectoryFile = "servers.json"

// DirectoryFormat is the version of that file.
const DirectoryFormat = 1

// Directory is what the servers in a cluster publish, so that agents can find and recognise them.
type Directory struct {
	Pin     pki.Pin        `json:"pin"`
	Servers []model.Server `json:"servers"`
}
