package survey

import (
	"encoding/json"
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

// k3s is how k3s or RKE2 was started, as they note on their Nodes. It may hold
// secrets, so only the addresses parsed from it are ever shown.
type k3s struct {
	// program is "k3s", "rke2" or empty.
	program string
	args    []string
	env     map[string]string
}

var (
	k3sPods     = netip.MustParsePrefix("10.42.0.0/16")
	k3sServices = netip.MustParsePrefix("10.43.0.0/16")
)

func k3sOf(annotations map[string]string) k3s {
	for _, program := range []string{"k3s", "rke2"} {
		k := k3s{program: program}
		if json.Unmarshal([]byte(annotations[program+".io/node-args"]), &k.args) == nil {
			_ = json.Unmarshal([]byte(annotations[program+".io/node-env"]), &k.env) // it may have none
			return k
		}
	}
	return k3s{}
}

func (k k3s) isServer() bool { return len(k.args) > 0 && k.args[0] == "server" }

// values returns all that a flag was given, with lists taken apart.
func (k k3s) values(flag string) (values []string) {
	for i, arg := range k.args {
		name, value, joined := strings.Cut(arg, "=")
		if name != "--"+flag {
			continue
		}
		if !joined && i+1 < len(k.args) {
			value = k.args[i+1]
		}
		values = slices.AppendSeq(values, strings.SplitSeq(value, ","))
	}
	return values
}

func (k k3s) prefixes(flag string) (prefixes []netip.Prefix) {
	for _, value := range k.values(flag) {
		if prefix, err := netip.ParsePrefix(strings.TrimSpace(value)); err == nil {
			prefixes = append(prefixes, prefix.Masked())
		}
	}
	return prefixes
}

// urlHost matches the host of a URL, without the brackets of an IPv6 address.
var urlHost = regexp.MustCompile(`^https://(?:[^/]*@)?(?:\[([^]]+)]|([^:/]+))`)

// joinedAt returns the server's address, unless it was given by name.
func (k k3s) joinedAt() netip.Addr {
	for _, text := range append(k.values("server"), k.env[strings.ToUpper(k.program)+"_URL"]) {
		if host := urlHost.FindStringSubmatch(text); host != nil {
			addr, _ := netip.ParseAddr(host[1] + host[2])
			return addr
		}
	}
	return netip.Addr{}
}

// k3sRanges returns those that the servers were given, or took by default.
func k3sRanges(nodes []*node) (pods, services []Range) {
	for _, n := range nodes {
		if !n.k3s.isServer() {
			continue
		}
		podPrefixes, servicePrefixes := n.k3s.prefixes("cluster-cidr"), n.k3s.prefixes("service-cidr")
		if len(podPrefixes) == 0 && slices.ContainsFunc(n.PodCIDRs, k3sPods.Overlaps) {
			podPrefixes = []netip.Prefix{k3sPods}
		}
		if len(servicePrefixes) == 0 {
			servicePrefixes = []netip.Prefix{k3sServices}
		}
		for _, prefix := range podPrefixes {
			if n.network == byFlannel { // another network may ignore the flag
				pods = append(pods, Range{Name: n.k3s.program + "'s --cluster-cidr", Prefix: prefix})
			}
		}
		for _, prefix := range servicePrefixes {
			services = append(services, Range{Name: n.k3s.program + "'s --service-cidr", Prefix: prefix})
		}
		break // servers whose ranges differ cannot join each other
	}
	return pods, services
}
