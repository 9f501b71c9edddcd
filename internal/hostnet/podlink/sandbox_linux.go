package podlink

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/twillnet/twill/internal/podapi"
)

// settleTimeout bounds the wait for the kernel's deferred work on a new veth.
// That normally takes under a millisecond, and a second if it is rate-limited.
const settleTimeout = 10 * time.Second

// Sandbox is a pod's network namespace.
type Sandbox struct {
	netns ns.NetNS
}

// OpenSandbox opens the namespace at path, which must not be the caller's own.
func OpenSandbox(path string) (*Sandbox, error) {
	netns, err := ns.GetNS(path)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNamespace, err)
	}
	var theirs, ours unix.Stat_t
	err = errors.Join(unix.Fstat(int(netns.Fd()), &theirs), unix.Stat("/proc/thread-self/ns/net", &ours))
	if err == nil && theirs.Dev == ours.Dev && theirs.Ino == ours.Ino {
		err = errors.New("it is the host's own: give the container one of its own")
	}
	if err != nil {
		_ = netns.Close()
		return nil, fmt.Errorf("%w %s: %w", ErrNamespace, path, err)
	}
	return &Sandbox{netns: netns}, nil
}

// NewSandbox makes a namespace that lasts until Close.
func NewSandbox() (*Sandbox, error) {
	netns, err := ns.TempNetNS()
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNamespace, err)
	}
	return &Sandbox{netns: netns}, nil
}

// Run calls f inside the namespace, where the sockets that it opens stay.
func (s *Sandbox) Run(f func() error) error { return s.netns.Do(func(ns.NetNS) error { return f() }) }

// Close lets go of the namespace.
func (s *Sandbox) Close() { _ = s.netns.Close() }

// onLink runs f inside the namespace.
func (s *Sandbox) onLink(name string, f func(netlink.Link) error) error {
	return s.netns.Do(func(ns.NetNS) error {
		link, err := netlink.LinkByName(name)
		if err == nil {
			err = f(link)
		}
		if err != nil {
			return fmt.Errorf("the pod's %s: %w", name, err)
		}
		return nil
	})
}

// Create makes an attachment's veth, with both ends down. It fails, and
// changes nothing, if either end exists.
func (s *Sandbox) Create(a podapi.Attachment) (Link, error) {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = Name(a)
	// udev replaces a MAC that the kernel chose, and the pod would keep the old one.
	attrs.HardwareAddr = randomMAC()
	veth := netlink.NewVeth(attrs)
	veth.PeerName = a.IfName
	veth.PeerNamespace = netlink.NsFd(s.netns.Fd())
	err := netlink.LinkAdd(veth)
	if errors.Is(err, unix.EEXIST) {
		return Link{}, fmt.Errorf("container %s already has an interface %s: delete that attachment first, or use another interface name", a.ContainerID, a.IfName)
	}
	if err != nil {
		return Link{}, fmt.Errorf("create a veth for %s: %w: the plugin needs root and a kernel with veth", a.IfName, err)
	}
	return Link{Name: attrs.Name, Index: veth.Index, MAC: attrs.HardwareAddr.String()}, nil
}

func randomMAC() net.HardwareAddr {
	mac := make(net.HardwareAddr, 6)
	_, _ = rand.Read(mac)  // never fails
	mac[0] = mac[0]&^1 | 2 // unicast, locally administered
	return mac
}

// Configure applies a lease to the pod's end of a connected veth, and returns
// that end's MAC. Once it returns, the first packet in either direction gets through.
func (s *Sandbox) Configure(host Link, ifName string, lease podapi.Lease) (mac string, err error) {
	hostMAC, err := net.ParseMAC(host.MAC)
	if err != nil {
		return "", err
	}
	if err := netlink.LinkSetMTU(host.device(), lease.MTU); err != nil {
		return "", fmt.Errorf("set the MTU of %s to %d: %w", host.Name, lease.MTU, err)
	}
	err = s.onLink(ifName, func(link netlink.Link) error {
		mac = link.Attrs().HardwareAddr.String()
		return configurePodEnd(link, hostMAC, lease)
	})
	if err != nil {
		return "", err
	}
	return mac, settle("carrier on "+host.Name, func() (bool, error) { return isRunning(host.Index) })
}

func configurePodEnd(link netlink.Link, hostMAC net.HardwareAddr, lease podapi.Lease) error {
	for _, a := range lease.Addresses {
		if err := setPodSysctls(link.Attrs().Name, a.IP.Is6()); err != nil {
			return err
		}
	}
	if err := netlink.LinkSetMTU(link, lease.MTU); err != nil {
		return fmt.Errorf("set the MTU to %d: %w", lease.MTU, err)
	}
	if err := netlink.LinkSetUp(link); err != nil {
		return fmt.Errorf("bring it up: %w", err)
	}
	for _, a := range lease.Addresses {
		if err := addAddress(link, a.IP); err != nil {
			return fmt.Errorf("add the address %s: %w", a.IP, err)
		}
		if err := addGateway(link.Attrs().Index, a.Gateway, hostMAC); err != nil {
			return fmt.Errorf("add the gateway %s: %w", a.Gateway, err)
		}
	}
	return settle("carrier", func() (bool, error) { return isRunning(link.Attrs().Index) })
}

func addAddress(link netlink.Link, ip netip.Addr) error {
	if ip.Is4() {
		return netlink.AddrAdd(link, &netlink.Addr{IPNet: netipx.AddrIPNet(ip)})
	}
	if err := netlink.AddrAdd(link, &netlink.Addr{IPNet: netipx.AddrIPNet(ip), Flags: unix.IFA_F_NODAD}); err != nil {
		return err
	}
	// Even without DAD, it is a kernel worker that makes the address local.
	return settle("its local route", func() (bool, error) {
		routes, err := netlink.RouteGet(ip.AsSlice())
		return len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL, err
	})
}

func addGateway(index int, gateway netip.Addr, hostMAC net.HardwareAddr) error {
	// The gateway's address is on another link of the host, which may therefore not answer for it.
	err := netlink.NeighSet(&netlink.Neigh{LinkIndex: index, IP: gateway.AsSlice(), HardwareAddr: hostMAC, State: netlink.NUD_PERMANENT})
	if err != nil {
		return err
	}
	route := &netlink.Route{LinkIndex: index, Gw: gateway.AsSlice(), Flags: int(netlink.FLAG_ONLINK)}
	if err = netlink.RouteAdd(route); errors.Is(err, unix.EEXIST) {
		// An earlier interface keeps the default route. IPv6's usual metric is 1024.
		route.Priority = 1024 + index
		err = netlink.RouteAdd(route)
	}
	return err
}

// isRunning reports whether the kernel has noticed a link's carrier. Until
// then, it drops what the link sends.
func isRunning(index int) (bool, error) {
	link, err := netlink.LinkByIndex(index)
	return err == nil && link.Attrs().OperState == netlink.OperUp, err
}

func settle(what string, done func() (bool, error)) error {
	deadline := time.Now().Add(settleTimeout)
	for pause := 100 * time.Microsecond; ; pause = min(2*pause, 20*time.Millisecond) {
		ok, err := done()
		switch {
		case err != nil:
			return fmt.Errorf("wait for %s: %w", what, err)
		case ok:
			return nil
		case time.Now().After(deadline):
			return fmt.Errorf("still waiting for %s after %s: check whether a network manager is taking over pod links", what, settleTimeout)
		}
		time.Sleep(pause)
	}
}

// Verify checks that ifName is the other end of host, is up, and has addrs,
// their default routes and, unless it is empty, mac.
func (s *Sandbox) Verify(host Link, ifName, mac string, addrs []podapi.Address) error {
	return s.onLink(ifName, func(link netlink.Link) error {
		switch attrs := link.Attrs(); {
		case attrs.ParentIndex != host.Index:
			return fmt.Errorf("it is not the other end of %s", host.Name)
		case attrs.Flags&net.FlagUp == 0:
			return errors.New("it is down")
		case mac != "" && mac != attrs.HardwareAddr.String():
			return fmt.Errorf("its MAC is %s, not %s", attrs.HardwareAddr, mac)
		}
		for _, a := range addrs {
			if err := verifyAddress(link, a); err != nil {
				return err
			}
		}
		return nil
	})
}

func verifyAddress(link netlink.Link, want podapi.Address) error {
	addrs, err := WholeDump(func() ([]netlink.Addr, error) { return netlink.AddrList(link, netlink.FAMILY_ALL) })
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(addrs, func(a netlink.Addr) bool { return addrOf(a.IP) == want.IP }) {
		return fmt.Errorf("it has lost the address %s", want.IP)
	}
	// Look in every table, because a chained sbr or vrf moves the route.
	routes, err := WholeDump(func() ([]netlink.Route, error) {
		filter := &netlink.Route{LinkIndex: link.Attrs().Index, Table: unix.RT_TABLE_UNSPEC}
		return netlink.RouteListFiltered(netlink.FAMILY_ALL, filter, netlink.RT_FILTER_OIF|netlink.RT_FILTER_TABLE)
	})
	if err != nil {
		return err
	}
	isDefault := func(r netlink.Route) bool {
		return addrOf(r.Gw) == want.Gateway && (r.Dst == nil || prefixLen(r.Dst) == 0)
	}
	if !slices.ContainsFunc(routes, isDefault) {
		return fmt.Errorf("it has lost its default route via %s", want.Gateway)
	}
	return nil
}

// RaiseLoopback brings lo up, and returns its addresses.
func (s *Sandbox) RaiseLoopback() (addrs []net.IPNet, err error) {
	err = s.onLink("lo", func(link netlink.Link) error {
		if err := netlink.LinkSetUp(link); err != nil {
			return err
		}
		list, err := WholeDump(func() ([]netlink.Addr, error) { return netlink.AddrList(link, netlink.FAMILY_ALL) })
		for _, a := range list {
			addrs = append(addrs, *a.IPNet)
		}
		return err
	})
	return addrs, err
}

// VerifyLoopback checks that lo is up.
func (s *Sandbox) VerifyLoopback() error {
	return s.onLink("lo", func(link netlink.Link) error {
		if link.Attrs().Flags&net.FlagUp == 0 {
			return errors.New("it is down")
		}
		return nil
	})
}
