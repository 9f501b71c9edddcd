package podlink

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/twillnet/twill/internal/podapi"
)

// is knows a link whose name or MAC has been changed. After a reboot, the index alone may be another's.
func (l Link) is(link netlink.Link) bool {
	attrs := link.Attrs()
	return attrs.Index == l.Index && (attrs.Name == l.Name || attrs.HardwareAddr.String() == l.MAC)
}

// Locate returns the link's present name, or ErrGone.
func (l Link) Locate() (string, error) {
	link, err := netlink.LinkByIndex(l.Index)
	switch {
	case isGone(err), err == nil && !l.is(link):
		return "", ErrGone
	case err != nil:
		return "", fmt.Errorf("look up a pod's link: %w", err)
	}
	return link.Attrs().Name, nil
}

// onLink is an address with the index of its link.
type onLink struct {
	index int
	addr  netip.Addr
}

// Inspection is the host's side of all pods at one moment.
type Inspection struct {
	routes         map[netip.Addr]Route
	links          map[int]netlink.Link
	addrs, proxies map[onLink]bool
}

// Inspect reads what Restore needs besides the routes.
func Inspect(routes map[netip.Addr]Route) (*Inspection, error) {
	links, linksErr := WholeDump(netlink.LinkList)
	addrs, addrsErr := WholeDump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_V6) })
	proxies, proxiesErr := listProxies()
	if err := errors.Join(linksErr, addrsErr, proxiesErr); err != nil {
		return nil, fmt.Errorf("list the pods' links: %w", err)
	}
	in := &Inspection{routes: routes, links: map[int]netlink.Link{}, addrs: map[onLink]bool{}, proxies: proxies}
	for _, link := range links {
		in.links[link.Attrs().Index] = link
	}
	for _, a := range addrs {
		in.addrs[onLink{a.LinkIndex, addrOf(a.IP)}] = true
	}
	return in, nil
}

func listProxies() (map[onLink]bool, error) {
	list, err := WholeDump(func() ([]netlink.Neigh, error) { return netlink.NeighProxyList(0, netlink.FAMILY_V6) })
	proxies := make(map[onLink]bool, len(list))
	for _, n := range list {
		proxies[onLink{n.LinkIndex, addrOf(n.IP)}] = true
	}
	return proxies, err
}

// Restore connects a link again unless it is right, or gone. A lease with no MTU leaves that as it is.
func (in *Inspection) Restore(link Link, lease podapi.Lease) (changed bool, err error) {
	found := in.links[link.Index]
	if found == nil || !link.is(found) {
		return false, nil
	}
	mac, err := net.ParseMAC(link.MAC)
	if err != nil {
		return false, err
	}
	attrs, device := found.Attrs(), link.device()
	var errs []error
	if attrs.Name != link.Name {
		// Before Linux 6.2, only a link that is down can be renamed.
		errs = append(errs, netlink.LinkSetDown(device), netlink.LinkSetName(device, link.Name))
	}
	if attrs.HardwareAddr.String() != link.MAC {
		errs = append(errs, netlink.LinkSetHardwareAddr(device, mac)) // the pod has it in a permanent entry
	}
	if attrs.MasterIndex != 0 {
		errs = append(errs, netlink.LinkSetNoMaster(device))
	}
	if len(errs) == 0 && in.connected(attrs, lease) {
		return false, nil
	}
	if err = errors.Join(append(errs, Connect(link, lease))...); err != nil {
		if _, gone := link.Locate(); errors.Is(gone, ErrGone) {
			return false, nil // a pod that ends meanwhile is no fault
		}
	}
	return err == nil, err
}

func (in *Inspection) connected(link *netlink.LinkAttrs, lease podapi.Lease) bool {
	for _, a := range lease.Addresses {
		if in.routes[a.IP] != (Route{LinkIndex: link.Index, Source: a.Gateway}) {
			return false
		}
		if a.IP.Is6() && !in.addrs[onLink{link.Index, addrOf(linkLocal(link.HardwareAddr))}] || a.Gateway.Is6() && !in.proxies[onLink{link.Index, a.Gateway}] {
			return false
		}
	}
	return link.Flags&net.FlagUp != 0 && (lease.MTU == 0 || link.MTU == lease.MTU) &&
		!slices.ContainsFunc(hostSysctls(slices.ContainsFunc(lease.Addresses, isIPv6)), func(s sysctl) bool { return s.wrong(link.Name) })
}
