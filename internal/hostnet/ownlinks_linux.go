package hostnet

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/twillnet/twill/internal/hostnet/podlink"
	"github.com/twillnet/twill/internal/model"
)

// aliasPrefix and a link's proper name make its alias, by which it is known if it is renamed.
const aliasPrefix = "twill:"

var ownNames = []string{model.TunnelLink, ipv4.vxlanLink, ipv6.vxlanLink}

func isVXLANName(name string) bool { return name == ipv4.vxlanLink || name == ipv6.vxlanLink }

// properName returns the name that twill gave a link, or "" if it is not the tunnel or a VXLAN link.
func properName(link netlink.Link) string {
	for _, name := range ownNames {
		if link.Attrs().Name == name || link.Attrs().Alias == aliasPrefix+name {
			return name
		}
	}
	return ""
}

// linkTable is what the host had when it was last read.
type linkTable struct {
	// own holds the tunnel and the VXLAN links, by name.
	own   map[string]netlink.Link
	names map[int]string
	// up holds the indexes of the links that can carry a route, by name.
	up     map[string]int
	bridge bridge
}

func (l linkTable) add(link netlink.Link) {
	attrs := link.Attrs()
	l.names[attrs.Index] = attrs.Name
	if attrs.Flags&net.FlagUp != 0 {
		l.up[attrs.Name] = attrs.Index
	}
	if properName(link) != "" {
		l.own[attrs.Name] = link
	}
}

func (l linkTable) remove(p *pass, link netlink.Link) {
	if name := link.Attrs().Name; p.did(RepairLink, "the removal of "+name, netlink.LinkDel(link)) {
		delete(l.own, name)
		delete(l.up, name)
	}
}

// findLinks reads the links, and gives twill's their names back.
func (h *Host) findLinks(p *pass) {
	all, err := podlink.WholeDump(netlink.LinkList)
	if !p.read("the links", err) {
		return
	}
	h.links = linkTable{own: map[string]netlink.Link{}, names: map[int]string{}, up: map[string]int{}, bridge: h.findBridge(p, all)}
	for _, link := range all {
		attrs, name := link.Attrs(), properName(link)
		if name != "" && name != attrs.Name {
			if slices.ContainsFunc(all, func(other netlink.Link) bool { return other.Attrs().Name == name }) {
				h.links.remove(p, link) // it has been replaced
				continue
			}
			// Before Linux 6.2, only a link that is down can be renamed.
			if !p.did(RepairLink, "the name of "+name, errors.Join(netlink.LinkSetDown(link), netlink.LinkSetName(link, name))) {
				continue
			}
			attrs.Name, attrs.Flags = name, attrs.Flags&^net.FlagUp
		}
		h.links.add(link)
	}
}

// linkSpec is how one of twill's links should be.
type linkSpec struct {
	name string
	mtu  int
	mac  net.HardwareAddr
	// addrs may be chosen as a source, and probeAddrs may not.
	addrs, probeAddrs []netip.Addr
}

func (h *Host) setUpLink(p *pass, spec linkSpec) {
	link := h.links.own[spec.name]
	if link == nil {
		p.did(RepairLink, spec.name, errors.New("the link is gone: if it does not come back, restart twill"))
		return
	}
	attrs := link.Attrs()
	if attrs.Alias != aliasPrefix+spec.name {
		p.did(RepairLink, "the alias of "+spec.name, netlink.LinkSetAlias(link, aliasPrefix+spec.name))
	}
	if attrs.MasterIndex != 0 {
		p.did(RepairLink, "the master of "+spec.name, netlink.LinkSetNoMaster(link))
	}
	if attrs.MTU != spec.mtu {
		p.did(RepairLink, "the MTU of "+spec.name, netlink.LinkSetMTU(link, spec.mtu))
	}
	if spec.mac != nil && !bytes.Equal(attrs.HardwareAddr, spec.mac) {
		p.did(RepairLink, "the MAC of "+spec.name, netlink.LinkSetHardwareAddr(link, spec.mac))
	}
	h.linkSysctls(p, spec.name)
	if attrs.Flags&net.FlagUp == 0 {
		if link.Type() == wireGuardKind {
			// The kernel does this as the link comes up. Doing it first lets uninstall undo it.
			h.setHostSysctl(p, ipv4Conf+"all/send_redirects", "0")
		}
		err := netlink.LinkSetUp(link)
		if errors.Is(err, unix.EADDRINUSE) && spec.name == model.TunnelLink {
			err = errors.New("another program has the node's UDP port: stop it, or choose another port with --node-port")
		} else if errors.Is(err, unix.EADDRINUSE) {
			err = fmt.Errorf("another program has UDP port %d: stop it, or give the cluster another VXLAN port", h.want.Trusted.VXLANPort)
		}
		if !p.did(RepairLink, "the link "+spec.name, err) {
			return
		}
		h.links.up[spec.name] = attrs.Index
	}
	setAddresses(p, link, spec)
}

func setAddresses(p *pass, link netlink.Link, spec linkSpec) {
	have, err := podlink.WholeDump(func() ([]netlink.Addr, error) { return netlink.AddrList(link, netlink.FAMILY_ALL) })
	if !p.read("the addresses of "+spec.name, err) {
		return
	}
	missing := slices.Concat(spec.addrs, spec.probeAddrs)
	for _, a := range have {
		prefix, _ := netipx.FromStdIPNet(a.IPNet)
		addr := prefix.Addr()
		want := address(addr, slices.Contains(spec.probeAddrs, addr))
		i := slices.Index(missing, addr)
		if i >= 0 && prefix.IsSingleIP() && a.Peer == nil && a.Scope == want.Scope &&
			a.Flags&unix.IFA_F_PERMANENT != 0 && (a.Flags&unix.IFA_F_DEPRECATED != 0) == (want.ValidLft != 0) {
			missing = slices.Delete(missing, i, i+1)
		} else if err := netlink.AddrDel(link, &a); !errors.Is(err, unix.EADDRNOTAVAIL) {
			p.did(RepairAddress, fmt.Sprintf("the removal of %s from %s", addr, spec.name), err)
		}
	}
	for _, addr := range missing {
		p.did(RepairAddress, fmt.Sprintf("%s on %s", addr, spec.name), addAddress(link, address(addr, slices.Contains(spec.probeAddrs, addr))))
	}
}

// address keeps a probe address from being chosen as a source: IPv4 passes over
// one of host scope, and IPv6 over one that is no longer preferred.
func address(addr netip.Addr, probe bool) *netlink.Addr {
	a := &netlink.Addr{IPNet: netipx.AddrIPNet(addr), Flags: unix.IFA_F_NODAD | unix.IFA_F_NOPREFIXROUTE}
	switch {
	case probe && addr.Is4():
		a.Scope = unix.RT_SCOPE_HOST
	case probe:
		a.ValidLft = deprecatedForever
	}
	return a
}
