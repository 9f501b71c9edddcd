package survey

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/model"
)

func pick[T any](random *rand.Rand, items ...T) T { return items[random.IntN(len(items))] }

// healthy makes a cluster that works: on one private network, all on a VPN, or all at public addresses.
func healthy(random *rand.Rand, size int) Facts {
	var facts Facts
	layout, backend := pick(random, "lan", "vpc", "vpn", "public", "nat"), pick(random, "vxlan", "wireguard", "host-gw", "calico")
	if layout != "lan" && backend == "host-gw" || layout == "nat" {
		backend = "wireguard"
	}
	base, dual := pick(random, "10.0", "172.20", "192.168"), random.IntN(2) == 0
	for i := range size {
		tail := fmt.Sprintf(".%d.%d", i/200, 2+i%200)
		public := pick(random, "198.18", "198.19") + tail
		internal := map[string]string{
			"lan": base, "vpc": pick(random, "10.0", "10.1", "172.20", "100.64"), "vpn": pick(random, "100.70", "100.101"),
			"public": "198.18", "nat": pick(random, "10.0", "192.168"),
		}[layout] + tail
		traits := []trait{podCIDR(fmt.Sprintf("10.%d.%d.0/24", 128+i/256, i%256))}
		if dual {
			internal += fmt.Sprintf(" %s::%x", map[string]string{"lan": "fd12", "vpc": "2001:db8", "vpn": "fd7a:115c:a1e0", "public": "2001:db8", "nat": "2001:db8"}[layout], i+1)
			traits = append(traits, podCIDR(fmt.Sprintf("fd42:0:0:%x::/64", i)))
		}
		if backend != "calico" {
			traits = append(traits, onFlannel(backend))
		}
		for _, addr := range addrs(internal) {
			if backend == "calico" {
				traits = append(traits, onCalico(netip.PrefixFrom(addr, addr.BitLen()-map[string]int{"lan": 16, "vpc": 12}[layout]).String()))
			}
		}
		switch {
		case layout == "nat":
			traits = append(traits, behindNAT(public))
		case random.IntN(3) == 0:
			traits = append(traits, external(public))
		}
		if layout == "vpc" {
			traits = append(traits, inCloud("aws"))
		}
		facts.Nodes = append(facts.Nodes, host(fmt.Sprint("n", i), internal, traits...))
	}
	server := facts.Nodes[0].Internal[0]
	if layout == "nat" {
		server = facts.Nodes[0].External[0]
	}
	return facts.with(Services, "kubernetes", "10.96.0.0/12").with(Pools, "default", "10.128.0.0/9").at(server.String())
}

func TestGeneratedHealthyClustersGiveNoFinding(t *testing.T) {
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		if report := Examine(healthy(random, pick(random, 1, 2, 3, 10, 250))); len(report.Findings) > 0 {
			t.Fatalf("seed %d: %+v", seed, report.Findings)
		}
	}
}

// jumbled has few addresses to choose from, so that every kind of fault comes up.
func jumbled(random *rand.Rand) (facts Facts) {
	address := func() string {
		return pick(random, "10.0.0.", "10.42.1.", "192.168.1.", "100.101.0.", "203.0.113.", "fd12::", "2001:db8::") + fmt.Sprint(1+random.IntN(3))
	}
	prefix := func() string { return fmt.Sprintf("10.42.%d.0/%d", 4*random.IntN(4), 22+random.IntN(3)) }
	for i := range 1 + random.IntN(8) {
		network := pick(random, vxlan, wireguard, hostGW, onFlannel("vxlan", address()), onCalico(address()))
		extra := pick(random, windows, lost, external(address()), behindNAT(address()), inCloud("aws"), inCloud("gce"), byK3s("server"))
		facts.Nodes = append(facts.Nodes, host(fmt.Sprint("n", i), address(), network, extra, podCIDR(prefix())))
	}
	for i := range random.IntN(4) {
		facts = facts.with(pick(random, Pools, ClusterCIDRs, Services), fmt.Sprint("r", i), prefix())
	}
	return facts.at(address())
}

func TestOrderDoesNotMatterAndOverlapsMatchAnOracle(t *testing.T) {
	for seed := range uint64(1000) {
		random := rand.New(rand.NewPCG(seed, 1))
		facts := jumbled(random)
		before := Examine(facts)
		random.Shuffle(len(facts.Nodes), reflect.Swapper(facts.Nodes))
		random.Shuffle(len(facts.Ranges), reflect.Swapper(facts.Ranges))
		if after := Examine(facts); !reflect.DeepEqual(before, after) {
			t.Fatalf("seed %d: got\n%+v\nand then\n%+v", seed, before, after)
		}
		var got, want []model.NodeName
		for _, root := range before.Findings {
			for _, f := range append(root.Symptoms, root) {
				if f.Code == PodRangesOverlap {
					got = f.Nodes
				}
			}
		}
		for _, a := range facts.Nodes {
			if slices.ContainsFunc(facts.Nodes, func(b Node) bool { return a.Name != b.Name && a.PodCIDRs[0].Overlaps(b.PodCIDRs[0]) }) {
				want = append(want, a.Name)
			}
		}
		if slices.Sort(want); !slices.Equal(got, want) {
			t.Fatalf("seed %d: the overlapping nodes are %v, not %v", seed, want, got)
		}
	}
}

func TestFiveThousandFaultyNodesGiveAShortReport(t *testing.T) {
	facts := cluster(cloudNode)
	for i := range 5000 {
		internal := fmt.Sprintf("192.168.%d.%d fd%02x:%x::1", i%250, 2+i/250, i%250, i)
		facts.Nodes = append(facts.Nodes, host(fmt.Sprint("n", i), internal, wireguard, podCIDR("10.42.0.0/24")))
	}
	report := Examine(facts)
	if len(report.Findings) != 2 || len(report.Nodes) != 5001 {
		t.Fatalf("got %.500s", outline(report.Findings))
	}
	for _, f := range report.Findings {
		if len(f.Nodes) != 5000 || len(f.Evidence) != diagnose.MaxEvidence+1 {
			t.Errorf("%s has %d nodes and %d lines", f.Code, len(f.Nodes), len(f.Evidence))
		}
	}
}
