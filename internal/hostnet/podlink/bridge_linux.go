package podlink

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/twillnet/twill/internal/flannel"
)

// AnswerOnBridge has the host answer on flannel's bridge for just these of twill's pods, since
// flannel's take the whole block to be on their link. IPv4 needs no list: proxy ARP follows the routes.
func AnswerOnBridge(addrs map[netip.Addr]bool) error {
	bridge, err := netlink.LinkByName(flannel.Bridge)
	if isGone(err) {
		return nil
	}
	proxies, listErr := listProxies()
	if err := errors.Join(err, listErr); err != nil {
		return fmt.Errorf("read the neighbours on %s: %w", flannel.Bridge, err)
	}
	index := bridge.Attrs().Index
	entry := func(addr netip.Addr) *netlink.Neigh {
		return &netlink.Neigh{LinkIndex: index, IP: addr.AsSlice(), Flags: netlink.NTF_PROXY}
	}
	var errs []error
	for proxy := range proxies {
		if proxy.index == index && !addrs[proxy.addr] {
			errs = append(errs, netlink.NeighDel(entry(proxy.addr)))
		}
	}
	for addr := range addrs {
		if addr.Is6() && !proxies[onLink{index, addr}] {
			errs = append(errs, netlink.NeighSet(entry(addr)))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("answer for pods on %s: %w", flannel.Bridge, err)
	}
	return nil
}
