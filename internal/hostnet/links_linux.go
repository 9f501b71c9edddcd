package hostnet

import (
	"fmt"
	"math"
	"os"
	"slices"
	"unsafe"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/twillnet/twill/internal/hostnet/podlink"
	"github.com/twillnet/twill/internal/links"
)

// tunnelTypes are the kinds of link that wrap packets. PPP is not among them, as it
// is more often a site's uplink than a VPN.
var tunnelTypes = []string{
	"tuntap", "tun", "wireguard", "ovpn", "ovpn-dco", "xfrm", "vti", "vti6",
	"ipip", "sit", "ip6tnl", "gre", "gretap", "ip6gre", "ip6gretap", "vxlan", "geneve",
}

// Links lists the host's links, other than twill's own, with their addresses,
// other than loopback and link-local ones.
func Links() ([]links.Link, error) {
	all, err := podlink.WholeDump(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list the host's links: %w", err)
	}
	addrs, err := podlink.WholeDump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list the host's addresses: %w", err)
	}
	byLink := map[int][]links.Address{}
	for _, a := range addrs {
		const unready = unix.IFA_F_TENTATIVE | unix.IFA_F_DADFAILED | unix.IFA_F_DEPRECATED
		if prefix, ok := netipx.FromStdIPNet(a.IPNet); ok && prefix.Addr().IsGlobalUnicast() {
			byLink[a.LinkIndex] = append(byLink[a.LinkIndex], links.Address{Prefix: prefix, Ready: a.Flags&unready == 0})
		}
	}

	var list []links.Link
	for _, link := range all {
		attrs := link.Attrs()
		if isOwn(attrs.Name) {
			continue
		}
		l := links.Link{Name: attrs.Name, Up: attrs.RawFlags&unix.IFF_LOWER_UP != 0, MTU: attrs.MTU, Addrs: byLink[attrs.Index]}
		switch {
		case attrs.RawFlags&unix.IFF_LOOPBACK != 0, link.Type() == "dummy":
			l.Kind = links.Holder
		case slices.Contains(tunnelTypes, link.Type()):
			l.Kind = links.VPN
		case len(l.Addrs) > 0:
			l.Mbps = speed(attrs.Name)
		}
		list = append(list, l)
	}
	return list, nil
}

// speed returns a link's speed in Mbit/s. One that does not say, as virtual cards
// do not, counts as gigabit, and a wireless one as slower than any cable.
func speed(link string) int {
	if _, err := os.Stat("/sys/class/net/" + link + "/phy80211"); err == nil {
		return 50
	}
	const unknown = 1000
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return unknown
	}
	defer unix.Close(fd)

	// struct ethtool_cmd, and a struct ifreq that points to it.
	settings := struct {
		cmd       uint32
		_         [8]byte
		speed     uint16
		_         [14]byte
		speedHigh uint16
		_         [14]byte
	}{cmd: unix.ETHTOOL_GSET}
	request := struct {
		name [unix.IFNAMSIZ]byte
		data unsafe.Pointer
		_    [16]byte
	}{data: unsafe.Pointer(&settings)}
	copy(request.name[:unix.IFNAMSIZ-1], link)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request)))
	mbps := uint32(settings.speedHigh)<<16 | uint32(settings.speed)
	if errno != 0 || mbps == 0 || mbps > math.MaxInt32 {
		return unknown
	}
	return int(mbps)
}
