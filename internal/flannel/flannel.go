// Package flannel knows flannel's names and formats. It does no I/O.
package flannel

import (
	"net/netip"
	"strings"
)

// What flannel keeps on a host.
const (
	Bridge = "cni0"
	// Network is the name of its CNI config, under which the runtime and host-local keep their files.
	Network = "cbr0"
	// ConfName is that config's file, less its ending.
	ConfName = "10-flannel"
)

// IsTunnel reports whether a link is a backend's, such as flannel.1, flannel-v6.1 or flannel-wg.
func IsTunnel(link string) bool { return strings.HasPrefix(link, "flannel") }

// IsLink reports whether a link is one of flannel's.
func IsLink(link string) bool { return link == Bridge || IsTunnel(link) }

// Key and a name make one of flannel's Node annotations.
const Key = "flannel.alpha.coreos.com/"

// LeaseKeys are the annotations that flanneld writes, and leaves behind.
func LeaseKeys() []string {
	return []string{Key + "kube-subnet-manager", Key + "backend-type", Key + "backend-data", Key + "backend-v6-data", Key + "public-ip", Key + "public-ipv6"}
}

// Lease is what a Node's annotations say.
type Lease struct {
	// Backend is empty unless flanneld has run there.
	Backend string
	// Overwrites are addresses that an operator had it advertise, and Chosen those by which one named its link.
	Overwrites, Chosen []netip.Addr
	// Garbled are the annotations that should hold such an address, and do not.
	Garbled []string
}

// LeaseOf reads a Node's annotations.
func LeaseOf(annotations map[string]string) (l Lease) {
	if annotations[Key+"kube-subnet-manager"] == "true" {
		l.Backend = strings.TrimSpace(annotations[Key+"backend-type"])
	}
	read := func(names ...string) (addrs []netip.Addr) {
		for _, name := range names {
			text := strings.TrimSpace(annotations[Key+name])
			if addr, err := netip.ParseAddr(text); err == nil && addr.IsGlobalUnicast() && addr.Zone() == "" {
				addrs = append(addrs, addr.Unmap())
			} else if text != "" {
				l.Garbled = append(l.Garbled, Key+name)
			}
		}
		return addrs
	}
	l.Overwrites, l.Chosen = read("public-ip-overwrite", "public-ipv6-overwrite"), read("node-public-ip", "node-public-ipv6")
	return l
}

// Flags returns the agent's flags that mean what the operator told flannel, less those that
// twill's own settings already decide.
func (l Lease) Flags(settings map[string]string) map[string]string {
	flags := map[string]string{}
	add := func(addrs []netip.Addr, names ...string) {
		for _, name := range names {
			if _, set := settings[name]; set {
				return
			}
		}
		for _, addr := range addrs {
			flags[names[0]] = strings.TrimPrefix(flags[names[0]]+","+addr.String(), ",")
		}
	}
	add(l.Overwrites, "node-external-ip", "public-ip")
	add(l.Chosen, "iface", "iface-regex", "iface-can-reach", "node-ip")
	return flags
}
