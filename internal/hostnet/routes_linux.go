package hostnet

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	mdnetlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/twillnet/twill/internal/hostnet/podlink"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/plan"
)

// routeProtocol tags the routes made here. The routes to local pods share the
// table under another tag, and belong to package podlink.
const routeProtocol = 116

// rtaNexthopID is the attribute of a route that uses a nexthop object.
const rtaNexthopID = 30

func isOwnTable(table int) bool { return table == model.RouteTable || table == model.ProbeTable }

type routeKey struct {
	table  int
	prefix netip.Prefix
}

func (k routeKey) String() string {
	return fmt.Sprintf("the route to %s in table %d", k.prefix, k.table)
}

// route is a way to a peer. The zero route is "unreachable".
type route struct {
	link        int
	via, source netip.Addr
	mtu         int
	// thrown leaves the prefix to the main table.
	thrown bool
}

// wantedRoutes sends through the tunnel what has no link for its own kind of path.
func (h *Host) wantedRoutes(p *pass) map[routeKey]route {
	wanted := make(map[routeKey]route, len(h.want.Routes)+len(h.want.PodRanges))
	for _, prefix := range h.want.PodRanges {
		// An address that no node holds must not fall through to the default route. flannel's routes are there too.
		wanted[routeKey{model.RouteTable, prefix}] = route{thrown: h.want.Stage.HasFlannel()}
	}
	for _, block := range h.bridgedBlocks() {
		wanted[routeKey{model.RouteTable, block}] = route{thrown: true}
	}
	linkTo := map[netip.Addr]string{} // by next hop
	probe := func(addr, via netip.Addr, link string) {
		key := routeKey{model.ProbeTable, hostPrefix(addr)}
		switch index, up := h.links.up[link]; {
		case !h.has(familyOf(addr)):
		case up:
			wanted[key] = route{link: index, via: via, source: h.want.Source(key.prefix)}
		default:
			// A probe must not find another way.
			wanted[key] = route{}
			p.did(RepairRoute, key.String(), fmt.Errorf("the link %s is down or gone", link))
		}
	}
	for _, n := range h.neighbours() {
		linkTo[n.Addr] = n.Link
		for _, addr := range n.VXLANAddrs {
			linkTo[addr] = familyOf(n.Addr).vxlanLink
			probe(addr, netip.Addr{}, linkTo[addr])
		}
		if n.NativeAddr.IsValid() {
			probe(n.NativeAddr, n.Addr, n.Link)
		}
	}
	for _, r := range h.want.Routes {
		key, source := routeKey{model.RouteTable, r.Prefix}, h.want.Source(r.Prefix)
		if index, up := h.links.up[linkTo[r.Via]]; up && unencrypted(r) {
			wanted[key] = route{link: index, via: r.Via, source: source, mtu: r.MTU}
		} else if index, up := h.links.up[model.TunnelLink]; up {
			wanted[key] = route{link: index, source: source, mtu: min(r.MTU, h.want.MTU)}
		}
	}
	return wanted
}

// unencrypted is false for a next hop of the other family, which IPv6 routes cannot have.
func unencrypted(r plan.Route) bool {
	return (r.Kind == model.PathNative || r.Kind == model.PathVXLAN) && r.Via.Is4() == r.Prefix.Addr().Is4()
}

// writeRoutes trusts h.routes. Each route is replaced in one step, so no packet finds none.
func (h *Host) writeRoutes(p *pass, wanted map[routeKey]route) (wrote bool) {
	for key, r := range wanted {
		if have, ok := h.routes[key]; (!ok || have != r) && p.did(RepairRoute, key.String(), netlink.RouteReplace(r.toNetlink(key))) {
			h.routes[key], wrote = r, true
		}
	}
	for key, r := range h.routes {
		if _, ok := wanted[key]; ok {
			continue
		}
		if err := netlink.RouteDel(r.toNetlink(key)); errors.Is(err, unix.ESRCH) || p.did(RepairRoute, "the removal of "+key.String(), err) {
			delete(h.routes, key)
		}
	}
	return wrote
}

// convergeRoutes reads the tables, and leaves in them only what is wanted.
func (h *Host) convergeRoutes(p *pass) {
	wanted := h.wantedRoutes(p)
	strangers, err := h.readRoutes(wanted)
	if err == nil && h.writeRoutes(p, wanted) && len(strangers) > 0 {
		strangers, err = h.readRoutes(wanted) // some have been replaced
	}
	if !p.read("twill's routes", err) {
		return
	}
	// The kernel may take a wanted route for a similar stranger. It announces that, so it is soon back.
	for _, r := range strangers {
		p.did(RepairRoute, "the removal of "+r.key.String(), r.remove(&h.kernel))
	}
}

// readRoutes sets h.routes to the wanted routes that are in place, and returns all others but the pods'.
func (h *Host) readRoutes(wanted map[routeKey]route) (strangers []foundRoute, err error) {
	h.routes = make(map[routeKey]route, len(wanted))
	found, err := listRoutes(&h.kernel)
	for _, r := range found {
		want, ok := wanted[r.key]
		switch {
		case ok && !r.odd && r.protocol == routeProtocol && r.route == want:
			h.routes[r.key] = want
		case !h.leadsToPod(r):
			strangers = append(strangers, r)
		}
	}
	return strangers, err
}

func (h *Host) leadsToPod(r foundRoute) bool {
	name, known := h.links.names[r.link] // a pod may have started since the links were read
	return r.protocol == podlink.RouteProtocol && r.key.table == model.RouteTable && r.key.prefix.IsSingleIP() &&
		!r.odd && r.link != 0 && !r.via.IsValid() && r.mtu == 0 && (!known || podlink.IsName(name))
}

func (r route) toNetlink(key routeKey) *netlink.Route {
	out := &netlink.Route{Dst: ipNet(key.prefix), Table: key.table, Protocol: routeProtocol, Type: unix.RTN_UNREACHABLE}
	if r.thrown {
		out.Type = unix.RTN_THROW
	} else if r.link != 0 {
		out.Type, out.LinkIndex, out.Src, out.MTU = unix.RTN_UNICAST, r.link, r.source.AsSlice(), r.mtu
	}
	if r.via.IsValid() {
		out.Gw, out.Flags = r.via.AsSlice(), int(netlink.FLAG_ONLINK)
	}
	return out
}

// foundRoute is a route as the kernel has it.
type foundRoute struct {
	route
	key      routeKey
	protocol uint8
	// odd says that it has something which twill gives no route.
	odd bool
	raw []byte
}

func listRoutes(kernel *socket) (routes []foundRoute, err error) {
	for _, f := range presentFamilies() {
		for _, table := range []uint32{model.RouteTable, model.ProbeTable} {
			header := make([]byte, unix.SizeofRtMsg)
			header[0] = f.af
			bodies, err := kernel.ask(unix.NETLINK_ROUTE, unix.RTM_GETROUTE, mdnetlink.Dump, appendAttribute(header, unix.RTA_TABLE, nl.Uint32Attr(table)))
			if err != nil {
				return nil, err
			}
			for _, body := range bodies {
				routes = append(routes, parseRoute(body))
			}
		}
	}
	return routes, nil
}

func parseRoute(body []byte) foundRoute {
	const defaultMetric6 = 1024
	header := nl.DeserializeRtMsg(body)
	r := foundRoute{protocol: header.Protocol, raw: body, odd: header.Tos != 0 || header.Src_len != 0}
	destination := netip.IPv4Unspecified()
	if header.Family == unix.AF_INET6 {
		destination = netip.IPv6Unspecified()
	}
	for kind, value := range attributes(body[unix.SizeofRtMsg:]) {
		switch kind {
		case unix.RTA_TABLE:
			r.key.table = number(value)
		case unix.RTA_DST:
			destination, _ = netip.AddrFromSlice(value)
		case unix.RTA_OIF:
			r.link = number(value)
		case unix.RTA_GATEWAY:
			r.via, _ = netip.AddrFromSlice(value)
		case unix.RTA_PREFSRC:
			r.source, _ = netip.AddrFromSlice(value)
		case unix.RTA_PRIORITY:
			r.odd = r.odd || header.Family != unix.AF_INET6 || number(value) != defaultMetric6
		case unix.RTA_METRICS:
			for metric := range attributes(value) {
				r.odd = r.odd || metric != unix.RTAX_MTU
			}
			r.mtu = number(attribute(value, unix.RTAX_MTU))
		case unix.RTA_CACHEINFO, unix.RTA_PREF:
		default:
			r.odd = true
		}
	}
	r.key.prefix = netip.PrefixFrom(destination, int(header.Dst_len))
	if header.Type != unix.RTN_UNICAST {
		r.route = route{thrown: header.Type == unix.RTN_THROW}
		r.odd = r.odd || header.Type != unix.RTN_UNREACHABLE && !r.thrown
	}
	return r
}

// remove hands the route back as it came, which is the one description that fits any.
func (r foundRoute) remove(kernel *socket) error {
	body, attrs := r.raw, r.raw[unix.SizeofRtMsg:]
	if attribute(attrs, rtaNexthopID) != nil {
		// The kernel adds the object's content when it tells, and refuses it when it is told.
		body = slices.Clone(r.raw[:unix.SizeofRtMsg])
		for kind, value := range attributes(attrs) {
			if slices.Contains([]uint16{unix.RTA_TABLE, unix.RTA_DST, unix.RTA_PRIORITY, rtaNexthopID}, kind) {
				body = appendAttribute(body, kind, value)
			}
		}
	}
	_, err := kernel.ask(unix.NETLINK_ROUTE, unix.RTM_DELROUTE, mdnetlink.Acknowledge, body)
	return err
}

// number reads a 32-bit attribute, which is 0 if it is absent.
func number(value []byte) int {
	if len(value) != 4 {
		return 0
	}
	return int(int32(binary.NativeEndian.Uint32(value)))
}
