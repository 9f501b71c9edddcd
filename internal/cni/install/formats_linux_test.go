package install

import (
	"testing"

	"github.com/twillnet/twill/internal/frozen"
)

// A runtime gives a pod's DEL the config that it has now or the one of the pod's ADD, and either may meet either plugin.
func TestTheFirstConflistIsStillWritten(t *testing.T) {
	today, err := conflist(Options{Socket: "/var/lib/twill/cni.sock"})
	must(t, err)
	must(t, frozen.Covers(today, frozen.File(t, "testdata/v1/"+confName, today)))
}
