package pods

import (
	"bytes"
	"log/slog"
	"net/netip"
	"os"
	"testing"

	"github.com/twillnet/twill/internal/frozen"
	"github.com/twillnet/twill/internal/hostnet/podlink"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/podapi"
	"github.com/twillnet/twill/internal/statefile"
)

// The file was written by a real agent. Every later twill must open it, so it is never changed.
func TestTheFirstFormatOpens(t *testing.T) {
	const path = "testdata/v1/leases.json"
	service, err := Open("testdata/v1", slog.New(slog.DiscardHandler))
	if err != nil || service.Count() != 1 {
		t.Fatalf("Open: %v", err)
	}
	file, err := statefile.Load[leaseFile](path, fileVersion)
	if err != nil {
		t.Fatal(err)
	}
	want, _ := os.ReadFile(path)
	if got, err := statefile.Encode(1, file); err != nil || !bytes.Equal(got, bytes.TrimSpace(want)) {
		t.Errorf("%s was read as %s (%v)", path, got, err)
	}
}

func TestEveryFieldOfALeaseOpens(t *testing.T) {
	addr := netip.MustParseAddr
	frozen.State(t, "testdata/v1/leases-full.json", fileVersion, leaseFile{
		Last: cursor{IPv4: addr("10.42.1.9"), IPv6: addr("fd42::9")},
		Leases: []lease{{
			Link: podlink.Link{Name: "twp0123456789ab", Index: 4, MAC: "da:10:e1:d8:4e:1c"}, Addrs: []netip.Addr{addr("10.42.1.2")},
			Gateways: []netip.Addr{addr("10.42.1.1")}, MTU: 1440, Network: "twill", Guarded: true,
			Attachment: podapi.Attachment{ContainerID: "c", IfName: "eth0"}, Pod: podapi.Pod{Namespace: "shop", Name: "db", UID: "uid-1"},
			Ports: []model.PortMapping{{Protocol: model.UDP, HostIP: addr("192.0.2.1"), HostPort: 8053, ContainerPort: 53}},
		}},
	})
}
