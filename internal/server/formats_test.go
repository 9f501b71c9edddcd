package server

import (
	"testing"

	"github.com/twillnet/twill/internal/control"
	"github.com/twillnet/twill/internal/frozen"
	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/registry"
)

func TestTheFirstFormatOpens(t *testing.T) {
	frozen.State(t, "testdata/v1/server.json", registry.Format, self{Name: "cloud", Pin: pki.Pin{1}, Learned: []control.Host{"203.0.113.7"}, Restored: true, Superseded: true})
}
