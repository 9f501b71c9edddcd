package podlink

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"github.com/twillnet/twill/internal/flannel"
)

// AnswerOnBridge has the host answer on flannel's bridge for just these of twill's pods, since
// flannel's take the whole block to be on their link. IPv4 needs no list: proxy ARP follows the routes.
func AnswerOnBridge(addrs map[netip.Addr]bool) error {
	bridge, err := netlink.LinkByName(flannel.Bridge)
	if isGone(err) {
		return nil
	}
	var entries []netlink.Neigh
	if err == nil {
		entries, err = netlink.NeighProxyList(bridge.Attrs().Index, netlink.FAMILY_V6)
	}
	if err != nil {
		return fmt.Errorf("read the neighbours on %s: %w", flannel.Bridge, err)
	}
	var errs []error
	answered := map[netip.Addr]bool{}
	for _, entry := range entries {
		addr, _ := netipx.FromStdIP(entry.IP)
		if answered[addr] = true; !addrs[addr] {
			errs = append(errs, netlink.NeighDel(&entry))
		}
	}
	for addr := range addrs {
		if addr.Is6() && !answered[addr] {
			errs = append(errs, netlink.NeighSet(&netlink.Neigh{LinkIndex: bridge.Attrs().Index, IP: addr.AsSlice(), Flags: netlink.NTF_PROXY}))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("answer for pods on %s: %w", flannel.Bridge, err)
	}
	return nil
}
