package hostnet

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/twillnet/twill/internal/links"
	"github.com/twillnet/twill/internal/model"
)

func isOwn(link string) bool {
	return link == model.TunnelLink || strings.HasPrefix(link, model.VXLANLink) || strings.HasPrefix(link, model.PodLinkPrefix)
}

// RouteTo is a links.Router for tunnel traffic, which bypasses twill's own routes.
func RouteTo(source, remote netip.Addr) (links.Route, bool) {
	routes, err := netlink.RouteGetWithOptions(remote.AsSlice(), &netlink.RouteGetOptions{Mark: model.BypassMark, SrcAddr: source.AsSlice()})
	if err != nil || len(routes) == 0 || routes[0].Type != unix.RTN_UNICAST && routes[0].Type != unix.RTN_LOCAL {
		return links.Route{}, false
	}
	link, err := netlink.LinkByIndex(routes[0].LinkIndex)
	if err != nil {
		return links.Route{}, false
	}
	route := links.Route{Source: source, Link: link.Attrs().Name}
	if !source.IsValid() {
		route.Source, _ = netipx.FromStdIP(routes[0].Src)
	}
	route.Gateway, _ = netipx.FromStdIP(routes[0].Gw)
	if via, ok := routes[0].Via.(*netlink.Via); ok { // an IPv6 router for IPv4
		route.Gateway, _ = netipx.FromStdIP(via.Addr)
	}
	return route, route.Source.IsValid()
}

// Watch calls changed whenever a link, address, route or rule changes, until ctx
// ends. It leaves out the routes that twill adds.
func Watch(ctx context.Context, changed func()) error {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK,
		unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE,
		unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_RULE)
	if err != nil {
		return fmt.Errorf("watch the host's network: %w", err)
	}
	defer socket.Close()
	defer context.AfterFunc(ctx, socket.Close)()
	changed() // whatever happened before the subscription
	for {
		messages, _, err := socket.Receive()
		switch {
		case ctx.Err() != nil:
			return nil //nolint:nilerr // the socket was closed on purpose
		case errors.Is(err, unix.ENOBUFS), slices.ContainsFunc(messages, isNews):
			changed()
		case err != nil:
			return fmt.Errorf("watch the host's network: %w", err)
		}
	}
}

func isNews(m syscall.NetlinkMessage) bool {
	return m.Header.Type != unix.RTM_NEWROUTE || len(m.Data) < unix.SizeofRtMsg || nl.DeserializeRtMsg(m.Data).Protocol != routeProtocol
}

func ipNet(p netip.Prefix) *net.IPNet { return netipx.PrefixIPNet(p) }
