package hostnet

import (
	"math"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// deprecatedForever, as the ValidLft of an IPv6 address, asks addAddress for one that stays but is never preferred.
const deprecatedForever = -1

// addAddress is netlink.AddrAdd, whose lifetimes cannot say "forever" where an int has 32 bits.
func addAddress(link netlink.Link, a *netlink.Addr) error {
	if a.ValidLft != deprecatedForever {
		return netlink.AddrAdd(link, a)
	}
	bits, _ := a.Mask.Size()
	header := nl.NewIfAddrmsg(unix.AF_INET6)
	header.Index, header.Prefixlen, header.Scope = uint32(link.Attrs().Index), uint8(bits), uint8(a.Scope)
	lifetimes := nl.IfaCacheInfo{IfaCacheinfo: unix.IfaCacheinfo{Valid: math.MaxUint32}}
	request := nl.NewNetlinkRequest(unix.RTM_NEWADDR, unix.NLM_F_CREATE|unix.NLM_F_EXCL|unix.NLM_F_ACK)
	request.AddData(header)
	request.AddData(nl.NewRtAttr(unix.IFA_LOCAL, a.IP))
	request.AddData(nl.NewRtAttr(unix.IFA_FLAGS, nl.Uint32Attr(uint32(a.Flags))))
	request.AddData(nl.NewRtAttr(unix.IFA_CACHEINFO, lifetimes.Serialize()))
	_, err := request.Execute(unix.NETLINK_ROUTE, 0)
	return err
}
