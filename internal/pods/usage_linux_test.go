package pods

import (
	"errors"
	"log/slog"
	"maps"
	"net/netip"
	"strconv"
	"testing"

	"github.com/twillnet/twill/internal/podapi"
)

var (
	preferred = netip.MustParsePrefix("10.9.0.0/28")
	spare     = netip.MustParsePrefix("10.1.0.0/28")
	gateway   = netip.MustParseAddr("10.9.0.1")
)

func TestPodsFillTheBlocksInOrder(t *testing.T) {
	s, err := Open(t.TempDir(), slog.Default())
	if err != nil {
		t.Fatal(err)
	}
	network := Network{Blocks: []netip.Prefix{preferred, spare}, Gateways: []netip.Addr{gateway}, Revision: 7}
	s.SetNetwork(network)
	add := func(name string, want netip.Prefix) {
		t.Helper()
		var l lease
		if l.Addrs, err = s.leases.pick(network, func(netip.Addr) bool { return false }, s.claimer()); err != nil || !want.Contains(l.Addrs[0]) {
			t.Fatalf("pod %s gets %v, %v, want an address of %s", name, l.Addrs, err, want)
		}
		l.Link.Name = name
		s.leases.put(l)
	}
	for i := range 13 {
		add(strconv.Itoa(i), preferred)
	}
	add("overflow", spare)
	s.leases.remove("4")
	add("successor", preferred)

	// Until it has looked at the host, there may be pods that it has not counted.
	usage, known := s.Usage(network.Blocks)
	if known || usage.Revision != 7 || !maps.Equal(usage.Pods, map[netip.Prefix]int{preferred: 13, spare: 1}) {
		t.Errorf("the usage is %+v, and known: %v", usage, known)
	}
	for _, network.Blocks = range [][]netip.Prefix{{preferred}, nil} {
		_, err := s.leases.pick(network, func(netip.Addr) bool { return false }, s.claimer())
		if refusal, ok := errors.AsType[*podapi.Error](err); !ok || refusal.Reason != podapi.Full {
			t.Errorf("with only %v open, a pod gets %v", network.Blocks, err)
		}
	}
}
