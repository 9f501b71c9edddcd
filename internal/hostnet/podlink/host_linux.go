package podlink

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/podapi"
)

// RouteProtocol tags the routes to pods, so that the kernel can list them
// without the routes to thousands of peers. No routing daemon has this number.
const RouteProtocol = 117

// Find looks a host link up by name. Unlike a dump, this cannot miss a link
// that exists, so ErrGone is proof.
func Find(name string) (Link, error) {
	return describe(netlink.LinkByName(name))
}

// FindIndex is Find by index. A link that is not a pod's gives ErrGone.
func FindIndex(index int) (Link, error) {
	return describe(netlink.LinkByIndex(index))
}

func describe(link netlink.Link, err error) (Link, error) {
	if isGone(err) {
		return Link{}, ErrGone
	}
	if err != nil {
		return Link{}, fmt.Errorf("look up a pod's link: %w", err)
	}
	attrs := link.Attrs()
	if !strings.HasPrefix(attrs.Name, model.PodLinkPrefix) {
		return Link{}, ErrGone
	}
	return Link{Name: attrs.Name, Index: attrs.Index, MAC: attrs.HardwareAddr.String()}, nil
}

func isGone(err error) bool {
	return errors.As(err, new(netlink.LinkNotFoundError)) || errors.Is(err, unix.ENODEV)
}

// Remove deletes a veth, if it exists, and with it the pod's end and all their routes.
func Remove(name string) error {
	link, err := Find(name)
	if errors.Is(err, ErrGone) {
		return nil
	}
	if err != nil {
		return err
	}
	if err := netlink.LinkDel(link.device()); err != nil && !isGone(err) {
		return fmt.Errorf("remove link %s: %w", name, err)
	}
	return nil
}

func (l Link) device() netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: l.Name, Index: l.Index}}
}

// Connect brings a host link up and routes the pod's addresses to it. It may be repeated.
func Connect(link Link, lease podapi.Lease) error {
	if lease.MTU != 0 {
		if err := netlink.LinkSetMTU(link.device(), lease.MTU); err != nil {
			return fmt.Errorf("set the MTU of %s to %d: %w", link.Name, lease.MTU, err)
		}
	}
	addrs := lease.Addresses
	v6 := slices.IndexFunc(addrs, isIPv6)
	if err := setSysctls(link.Name, hostSysctls(v6 >= 0)...); err != nil {
		return err
	}
	if err := netlink.LinkSetUp(link.device()); err != nil {
		return fmt.Errorf("bring up %s: %w", link.Name, err)
	}
	if v6 >= 0 {
		if err := enableDiscovery(link, addrs[v6].Gateway); err != nil {
			return fmt.Errorf("set up IPv6 on %s: %w", link.Name, err)
		}
	}
	for _, a := range addrs {
		// Replace, because the kernel may still be tearing down the address's last link.
		err := netlink.RouteReplace(&netlink.Route{
			LinkIndex: link.Index,
			Dst:       netipx.AddrIPNet(a.IP),
			Src:       a.Gateway.AsSlice(),
			Scope:     netlink.SCOPE_LINK,
			Table:     model.RouteTable,
			Protocol:  RouteProtocol,
		})
		if err != nil {
			return fmt.Errorf("route %s to %s from the mesh address %s: %w", a.IP, link.Name, a.Gateway, err)
		}
	}
	return nil
}

func isIPv6(a podapi.Address) bool { return a.IP.Is6() }

func linkLocal(mac net.HardwareAddr) net.IP {
	return net.IP{0xfe, 0x80, 0, 0, 0, 0, 0, 0, mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]}
}

// enableDiscovery lets the two ends find each other's MAC over IPv6.
func enableDiscovery(link Link, gateway netip.Addr) error {
	mac, err := net.ParseMAC(link.MAC)
	if err != nil {
		return err
	}
	// A host solicits for forwarded packets only from a link-local address. The
	// one that the kernel would make may be tentative for a second or two.
	err = netlink.AddrReplace(link.device(), &netlink.Addr{
		IPNet: &net.IPNet{IP: linkLocal(mac), Mask: net.CIDRMask(64, 128)},
		Flags: unix.IFA_F_NODAD,
	})
	if err != nil || !gateway.IsValid() {
		return err
	}
	// Changing the pod's MAC flushes even its permanent neighbours. It then asks
	// for the gateway, and IPv6 answers for another link's address only as a proxy.
	return netlink.NeighSet(&netlink.Neigh{LinkIndex: link.Index, IP: gateway.AsSlice(), Flags: netlink.NTF_PROXY})
}

// Routes returns the host's routes to pods, by pod address.
func Routes() (map[netip.Addr]Route, error) {
	h, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("list the routes to pods: %w", err)
	}
	defer h.Close()
	// This has the kernel do the filtering. Before Linux 4.20 the library does it.
	_ = h.SetStrictCheck(true)

	families := []int{netlink.FAMILY_V4}
	if kernelHasIPv6() {
		families = append(families, netlink.FAMILY_V6)
	}
	routes := make(map[netip.Addr]Route)
	for _, family := range families {
		list, err := dumpRoutes(h, family)
		if err != nil {
			return nil, fmt.Errorf("list the routes to pods: %w", err)
		}
		for _, r := range list {
			if r.Dst != nil && addrOf(r.Dst.IP).BitLen() == prefixLen(r.Dst) {
				routes[addrOf(r.Dst.IP)] = Route{LinkIndex: r.LinkIndex, Source: addrOf(r.Src)}
			}
		}
	}
	return routes, nil
}

func dumpRoutes(h *netlink.Handle, family int) ([]netlink.Route, error) {
	filter := &netlink.Route{Table: model.RouteTable, Protocol: RouteProtocol}
	list, err := WholeDump(func() ([]netlink.Route, error) {
		return h.RouteListFiltered(family, filter, netlink.RT_FILTER_TABLE|netlink.RT_FILTER_PROTOCOL)
	})
	if errors.Is(err, unix.ENOENT) {
		return nil, nil // A table does not exist until its first route.
	}
	return list, err
}

// WholeDump repeats a dump that a concurrent change interrupted.
func WholeDump[T any](dump func() ([]T, error)) (list []T, err error) {
	for range 10 {
		if list, err = dump(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return list, err
}

func addrOf(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

func prefixLen(n *net.IPNet) int {
	ones, _ := n.Mask.Size()
	return ones
}
