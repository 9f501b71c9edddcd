package hostnet

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/hostnet/podlink"
	"github.com/twillnet/twill/internal/model"
)

// This file keeps flannel's pods and traffic working beside twill's.

// bridge is flannel's, once it is known to serve this node's block. Other runtimes use the name too.
type bridge struct {
	link netlink.Link
	pods int
}

func (h *Host) findBridge(p *pass, all []netlink.Link) (b bridge) {
	i := slices.IndexFunc(all, func(link netlink.Link) bool { return link.Attrs().Name == flannel.Bridge && link.Type() == "bridge" })
	if i < 0 {
		return b
	}
	addrs, err := podlink.WholeDump(func() ([]netlink.Addr, error) { return netlink.AddrList(all[i], netlink.FAMILY_ALL) })
	if !p.read("the addresses of "+flannel.Bridge, err) || !slices.ContainsFunc(addrs, func(a netlink.Addr) bool {
		addr, _ := netipx.FromStdIP(a.IP)
		return slices.Contains(h.want.Addresses, addr) // its gateway is the mesh address
	}) {
		return b
	}
	b.link = all[i]
	for _, link := range all {
		if link.Attrs().MasterIndex == b.link.Attrs().Index {
			b.pods++
		}
	}
	return b
}

// Bridge reports whether flannel's bridge serves this node's block, and how many pods are on it.
func (h *Host) Bridge() (pods int, found bool) {
	return h.links.bridge.pods, h.links.bridge.link != nil
}

// bridgedBlocks are those whose pods may be on the bridge, which the main table leads to.
func (h *Host) bridgedBlocks() []netip.Prefix {
	if h.links.bridge.link == nil {
		return nil
	}
	return model.FirstBlocks(h.want.Blocks)
}

// flannelSysctls sets up flannel's links. The notes are for uninstalling.
func (h *Host) flannelSysctls(p *pass) {
	var settings [][2]string
	if h.links.bridge.link != nil {
		// Its pods ask their link for twill's, and the host answers without the usual random wait.
		settings = [][2]string{
			{"net/ipv4/neigh/" + flannel.Bridge + "/proxy_delay", "0"}, {ipv4Conf + flannel.Bridge + "/proxy_arp", "1"},
			{"net/ipv6/neigh/" + flannel.Bridge + "/proxy_delay", "0"}, {ipv6Conf + flannel.Bridge + "/proxy_ndp", "1"},
		}
	}
	for name := range h.links.up {
		if h.want.Stage.HasFlannel() && flannel.IsTunnel(name) {
			settings = append(settings, [2]string{ipv4Conf + name + "/rp_filter", looseFilter})
		}
	}
	for _, s := range settings {
		if have := sysctl(s[0]); have != s[1] && have != "" {
			changes := p.changes
			p.changes = nil // flannel makes its links anew, which is no damage
			h.setHostSysctl(p, s[0], s[1])
			p.changes = changes
		}
	}
}
