package survey

import (
	"fmt"
	"slices"

	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/model"
)

// maxWitnesses bounds the sites that each address is held against, so that the work is not quadratic.
const maxWitnesses = 32

// checkEndpoints finds the private addresses that are advertised to nodes with no route to them.
func (s *survey) checkEndpoints(sites []*site) {
	var e evidence
	var found, unsure []*tunnel
	for _, f := range families {
		witnesses := witnessesOf(sites, f)
		for _, home := range sites {
			for _, t := range tunnelsOf(home.nodes, f) {
				if model.IsPublic(t.addr) || t.onVPN() {
					continue
				}
				if i := slices.IndexFunc(witnesses, func(w *site) bool { return w.cannotReach(t.addr, f, home) != "" }); i >= 0 {
					found = append(found, t)
					e.add(t.node.Name, "%s: %s, which is private, and %s is on another network: %s", t.node.Name, t, witnesses[i].nodes[0].Name, witnesses[i].cannotReach(t.addr, f, home))
				} else if home.open[f] || slices.ContainsFunc(witnesses, func(w *site) bool { return w != home && w.foreign(t.addr, home) }) {
					unsure = append(unsure, t)
				}
			}
		}
	}
	if len(found) > 0 {
		s.find(PrivateEndpoint, e, fmt.Sprintf("%s advertises private addresses to nodes on other networks, which cannot dial them", found[0].node.network),
			found[0].publish()+". twill finds each node's public address by itself, and relays where no port can be opened")
	}
	if len(unsure) > 0 {
		s.unknown("private endpoints", namesOf(unsure), "other nodes advertise public addresses or are in unrelated private ranges, and nothing shows whether they have a route to these")
	}
}

// witnessesOf returns sites that tunnel in a family, with the most telling first.
func witnessesOf(sites []*site, f *family) []*site {
	sites = those(sites, func(s *site) bool {
		return slices.ContainsFunc(tunnelsOf(s.nodes, f), func(t *tunnel) bool { return !t.onVPN() })
	})
	rank := func(s *site) int {
		return slices.Index([]bool{s.exposed(f), s.sign != "", s.public.IsValid(), true}, true)
	}
	slices.SortStableFunc(sites, func(a, b *site) int { return rank(a) - rank(b) })
	return sites[:min(len(sites), maxWitnesses)]
}

// publish says how to make the pod network advertise a public address.
func (t *tunnel) publish() string {
	address := "PUBLIC_ADDRESS"
	if external, ok := t.family.first(those(t.node.External, model.IsPublic)); ok {
		address = external.String()
	}
	port := "the backend's UDP port"
	if t.port != 0 {
		port = fmt.Sprintf("UDP %d", t.port)
	}
	switch {
	case t.node.network == byCalico:
		return "Calico cannot cross NAT: route these networks to each other, or put all nodes on one VPN and name its interface with IP_AUTODETECTION_METHOD=interface=NAME"
	case t.node.k3s.Program == "k3s":
		return fmt.Sprintf("give the k3s servers --flannel-external-ip, and each node its public address (on %s, --node-external-ip=%s), and let %s reach it there", t.node.Name, address, port)
	}
	return fmt.Sprintf("give each node its public address, as in 'kubectl annotate --overwrite node %s %s%s-overwrite=%s', restart flannel, and let %s reach it there",
		t.node.Name, flannel.Key, t.family.publicIP, address, port)
}
