package hostnet

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"
	mdnetlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/hostnet/podlink"
	"github.com/twillnet/twill/internal/plan"
)

// flannelChain is one that flanneld adds with iptables, and the built-in one that leads to it.
type flannelChain struct{ table, from, name string }

var (
	flannelMasquerade = flannelChain{"nat", "POSTROUTING", "FLANNEL-POSTRTG"}
	flannelForward    = flannelChain{"filter", "FORWARD", "FLANNEL-FWD"}
)

// flannelComment starts that of each rule which flanneld writes.
const flannelComment = "flanneld "

// RemoveFlannel takes away flannel's links, routes and rules. Its bridge, and the rules that let
// that through a firewall, stay until the last pod has left it: done says that they too have gone.
func (h *Host) RemoveFlannel() (r Removal, done bool, _ error) {
	all, err := podlink.WholeDump(netlink.LinkList)
	if err != nil {
		return r, false, fmt.Errorf("list the links: %w", err)
	}
	p := new(pass)
	b := h.findBridge(p, all)
	done = b.pods == 0 && p.err() == nil
	errs := []error{p.err(), h.removeFlannelRoutes(&r), flannelMasquerade.remove(&r)}
	for _, link := range all {
		if name := link.Attrs().Name; flannel.IsTunnel(name) || done && link == b.link {
			errs = append(errs, r.note("link", name, netlink.LinkDel(link)))
		}
	}
	errs = append(errs,
		removeTable(&r, &nftables.Table{Name: "flannel-ipv4", Family: nftables.TableFamilyIPv4}),
		removeTable(&r, &nftables.Table{Name: "flannel-ipv6", Family: nftables.TableFamilyIPv6}))
	if done {
		errs = append(errs, flannelForward.remove(&r), checkLegacyFlannel())
	}
	return r, done, errors.Join(errs...)
}

// removeFlannelRoutes is for host-gw and DirectRouting, whose routes go with no link.
func (h *Host) removeFlannelRoutes(r *Removal) error {
	routes, err := podlink.WholeDump(func() ([]netlink.Route, error) { return netlink.RouteList(nil, netlink.FAMILY_ALL) })
	errs := []error{err}
	for _, route := range routes {
		if route.Dst == nil || route.Gw == nil || route.Protocol != unix.RTPROT_BOOT || flannel.IsTunnel(h.links.names[route.LinkIndex]) {
			continue
		}
		prefix, _ := netipx.FromStdIPNet(route.Dst)
		if slices.ContainsFunc(h.want.Routes, func(peer plan.Route) bool { return peer.Prefix == prefix }) {
			errs = append(errs, r.note("route", prefix.String(), netlink.RouteDel(&route)))
		}
	}
	return errors.Join(errs...)
}

// remove also takes the rules that older releases of flannel put straight in the built-in chain.
func (c flannelChain) remove(r *Removal) error {
	var reader nftReader
	defer reader.close()
	var errs []error
	for _, family := range []nftables.TableFamily{nftables.TableFamilyIPv4, nftables.TableFamilyIPv6} {
		conn, table := new(nftables.Conn), &nftables.Table{Name: c.table, Family: family}
		rules, err := reader.get(unix.NFT_MSG_GETRULE, mdnetlink.Dump, family, c.table, c.from)
		found := false
		for _, o := range rules {
			if handle := attribute(o.attrs, unix.NFTA_RULE_HANDLE); len(handle) == 8 && (bytes.Contains(o.attrs, []byte(c.name)) || bytes.Contains(o.attrs, []byte(flannelComment))) {
				found, err = true, errors.Join(err, conn.DelRule(&nftables.Rule{Table: table, Chain: &nftables.Chain{Name: c.from}, Handle: binary.BigEndian.Uint64(handle)}))
			}
		}
		body := appendAttribute(nftRequest(family, c.table), unix.NFTA_CHAIN_NAME, []byte(c.name+"\x00"))
		chains, chainErr := reader.request(unix.NFT_MSG_GETCHAIN, 0, body)
		if own := (&nftables.Chain{Table: table, Name: c.name}); len(chains) > 0 {
			conn.FlushChain(own)
			conn.DelChain(own)
		}
		if err = errors.Join(err, chainErr, conn.Flush()); err != nil || found || len(chains) > 0 {
			errs = append(errs, r.note("rules", fmt.Sprintf("%s in %s %s", c.name, tableFamilies[family], c.table), err))
		}
	}
	return errors.Join(errs...)
}

// checkLegacyFlannel gives the commands for iptables-legacy, which twill's pod has no means to change.
func checkLegacyFlannel() error {
	var commands []string
	for _, f := range families {
		c, err := readLegacyChain(f)
		if err != nil {
			return fmt.Errorf("read %s: %w", c, err)
		}
		if bytes.Contains(c.rules, []byte(flannelComment)) {
			commands = append(commands, fmt.Sprintf("%s-legacy-save | grep -vi flannel | %[1]s-legacy-restore", c.abi.program))
		}
	}
	if len(commands) == 0 {
		return nil
	}
	return fmt.Errorf("its rules are in iptables-legacy, where they stay until a reboot: or run on the host %s", strings.Join(commands, "; "))
}
