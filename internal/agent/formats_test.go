package agent

import (
	"bytes"
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/twillnet/twill/internal/control"
	"github.com/twillnet/twill/internal/frozen"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/statefile"
	"github.com/twillnet/twill/internal/traverse"
)

// The files in testdata were written by twill itself, with throwaway keys. Every
// later twill must open them, so they are never changed.
const firstFormat = "testdata/v1"

// mustHoldAllOf fails if value lacks anything that the file has.
func mustHoldAllOf[T any](t *testing.T, path string, value T) {
	t.Helper()
	want, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	if got, err := statefile.Encode(1, value); err != nil || !bytes.Equal(got, bytes.TrimSpace(want)) {
		t.Errorf("%s was read as %s (%v)", path, got, err)
	}
}

func TestTheFirstFormatsOpen(t *testing.T) {
	log := slog.New(slog.DiscardHandler)
	member, err := loadMembership(firstFormat, Config{Log: log}, false)
	if err != nil {
		t.Fatal(err)
	}
	saved, err := loadSaved(firstFormat, log)
	if err != nil {
		t.Fatal(err)
	}
	mustHoldAllOf(t, member.path, member.identity)
	mustHoldAllOf(t, savedPath(firstFormat), saved)

	self := saved.View.Nodes[member.id()]
	if !member.joined.Load() || self.Name != "home" || self.TunnelKey != member.tunnelKey().Public() || self.Addresses[0] != netip.MustParseAddr("10.42.1.1") {
		t.Errorf("the keys do not lead to the node in the view: %+v", self)
	}
}

func TestTheFirstDirectoryOpens(t *testing.T) {
	servers := &serverList{bootstrapDir: firstFormat}
	if err := servers.reload(); err != nil {
		t.Fatal(err)
	}
	mustHoldAllOf(t, filepath.Join(firstFormat, "servers.json"), control.Directory{Pin: servers.pin, Servers: servers.published})
}

func TestTheFirstListOfServersOpens(t *testing.T) {
	saved, err := loadServers(firstFormat)
	if mustHoldAllOf(t, serversPath(firstFormat), saved); err != nil {
		t.Error(err)
	}
}

func TestSettingsOpenOrAreDoneWithout(t *testing.T) {
	dataDir := t.TempDir()
	first, err := filepath.Abs(firstFormat)
	if err := errors.Join(err, os.Symlink(first, filepath.Join(dataDir, "agent"))); err != nil {
		t.Fatal(err)
	}
	settings, err := LoadSettings(dataDir)
	if mustHoldAllOf(t, filepath.Join(firstFormat, "settings.json"), settings); err != nil {
		t.Error(err)
	}

	for content, refused := range map[string]bool{`{"version":1,"da`: false, `{"version":2,"data":[]}`: true} {
		path := settingsPath(t.TempDir())
		if err := errors.Join(os.Mkdir(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(content), 0o600)); err != nil {
			t.Fatal(err)
		}
		if got, err := LoadSettings(filepath.Dir(filepath.Dir(path))); got != nil || (err != nil) != refused {
			t.Errorf("%s gave %v, %v", content, got, err)
		}
	}
}

func TestEveryFieldOfTheViewOpens(t *testing.T) {
	addr, prefixes := netip.MustParseAddr, func(text string) []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix(text)} }
	seen := model.Candidate{Addr: netip.MustParseAddrPort("203.0.113.7:7351"), Origin: model.OriginMapped}
	frozen.State(t, filepath.Join(firstFormat, "view-full.json"), savedFormat, savedState{
		View: model.View{
			Ranges: model.Ranges{
				Pods: prefixes("10.42.0.0/16"), Services: prefixes("10.43.0.0/16"), CarriedPorts: []uint16{10250}, Policies: true,
				Trust: model.Trust{Ranges: prefixes("192.168.1.0/24"), VXLANPort: 4789, VNI: 4096},
				API:   model.API{Service: netip.MustParseAddrPort("10.43.0.1:443")},
			},
			Nodes: map[model.NodeID]model.Node{1: {
				ID: 1, Name: "home", TunnelKey: model.Key{2}, ProbeKey: model.Key{3}, Revision: 1<<63 + 1, Relay: true, Windows: true,
				Addresses: []netip.Addr{addr("10.42.1.1")}, Internal: []netip.Addr{addr("192.168.1.10")},
				Blocks: []model.Block{{Prefix: prefixes("10.42.1.0/24")[0], Carrier: 4, Rank: model.Closed, Kept: model.KeptForMesh}},
				Presence: model.Presence{
					Candidates: []model.Candidate{seen}, NAT: model.NATHard, Seen: seen.Addr,
					Overlay: model.Overlay{Serial: 5, Address: addr("192.168.1.10"), MAC: model.MAC{2, 6}, Carrier: 4, CarrierAddress: addr("192.168.1.11")},
				},
			}},
		},
		Peers: map[model.NodeID]traverse.Memory{1: {Direct: seen, Source: addr("192.168.1.12"), Traffic: frozen.Time}},
	})
}
