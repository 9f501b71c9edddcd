package hostnet

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/twillnet/twill/internal/footprint"
	"github.com/twillnet/twill/internal/hostnet/podlink"
	"github.com/twillnet/twill/internal/model"
)

const (
	sysctlRoot     = "/proc/sys/"
	ipv4Conf       = "net/ipv4/conf/"
	ipv6Conf       = "net/ipv6/conf/"
	ipv4Forwarding = "net/ipv4/ip_forward"
	ipv6Forwarding = ipv6Conf + "all/forwarding"
	// defaultRA is what new links take their accept_ra from.
	defaultRA = ipv6Conf + "default/accept_ra"
	// looseFilter is for rp_filter, as the two ends of a pair change path at different moments.
	looseFilter = "2"
)

// sysctl returns "" for a setting that does not exist.
func sysctl(name string) string {
	b, _ := os.ReadFile(sysctlRoot + name)
	return strings.TrimSpace(string(b))
}

func writeSysctl(name, value string) error { return os.WriteFile(sysctlRoot+name, []byte(value), 0) }

func presentFamilies() []family {
	if _, err := os.Stat(sysctlRoot + ipv6Conf); errors.Is(err, fs.ErrNotExist) {
		return []family{ipv4}
	}
	return families
}

// confLinks lists the links that have settings of a family, and "default". It leaves out twill's.
func confLinks(f family) (names []string) {
	entries, _ := os.ReadDir(sysctlRoot + f.conf) // a kernel without the family has none
	for _, e := range entries {
		if name := e.Name(); name != "all" && !podlink.IsName(name) && !slices.Contains(ownNames, name) {
			names = append(names, name)
		}
	}
	return names
}

// linkSysctls sets up one of twill's links. It writes only values that differ, as some writes have side effects.
func (h *Host) linkSysctls(p *pass, link string) {
	const noLinkLocal = "1"
	v4, v6 := ipv4Conf+link, ipv6Conf+link
	settings := [][2]string{
		{v4 + "/rp_filter", looseFilter}, {v4 + "/forwarding", "1"},
		{v6 + "/accept_ra", "0"}, {v6 + "/addr_gen_mode", noLinkLocal}, {v6 + "/disable_ipv6", "1"},
	}
	if h.has(ipv6) {
		settings[len(settings)-1][1] = "0"
	}
	for _, s := range settings {
		if have := sysctl(s[0]); have != s[1] && have != "" {
			p.did(RepairSysctl, s[0], writeSysctl(s[0], s[1]))
		}
	}
}

// setHostSysctl changes a setting that is not twill's, having noted how it was.
func (h *Host) setHostSysctl(p *pass, name, value string, sideEffects ...footprint.Sysctl) {
	was := sysctl(name)
	err := h.record.NoteSysctls(append(sideEffects, footprint.Sysctl{Name: name, Was: was, Set: value})...)
	if err == nil && was == value {
		return
	}
	if err == nil {
		err = writeSysctl(name, value)
	}
	p.did(RepairSysctl, name, err)
}

// forward turns on forwarding for the families that pods have.
func (h *Host) forward(p *pass) {
	if h.has(ipv4) {
		h.turnOnForwarding(p, ipv4)
		// IPv4 forwards only what arrives by a link that has forwarding on itself.
		for _, link := range h.uplinks() {
			if name := ipv4Conf + link + "/forwarding"; sysctl(name) == "0" {
				h.setHostSysctl(p, name, "1")
			}
		}
	}
	if !h.has(ipv6) {
		return
	}
	switch sysctl(ipv6Forwarding) {
	case "":
		p.did(RepairSysctl, "IPv6", errors.New("the cluster has an IPv6 pod range, but this kernel has no IPv6: boot without ipv6.disable=1"))
	case "0":
		// Forwarding makes the kernel ignore router advertisements and drop the routes learned
		// from them, unless accept_ra is 2. So present and future links that would take them go on.
		for _, link := range confLinks(ipv6) {
			if conf := ipv6Conf + link; link != "lo" && sysctl(conf+"/accept_ra") == "1" && sysctl(conf+"/forwarding") == "0" {
				h.setHostSysctl(p, conf+"/accept_ra", "2")
			}
		}
		fallthrough
	default:
		h.keepAdvertisements(p)
		h.turnOnForwarding(p, ipv6)
	}
}

// keepAdvertisements raises accept_ra again where a reload of sysctls has put back the
// usual value, under which a host that forwards loses its default route.
func (h *Host) keepAdvertisements(p *pass) {
	for _, s := range h.record.Sysctls {
		if h.has(ipv6) && strings.HasSuffix(s.Name, "/accept_ra") && s.Set == "2" && sysctl(s.Name) == "1" {
			p.did(RepairSysctl, s.Name, writeSysctl(s.Name, s.Set))
		}
	}
}

// turnOnForwarding notes the switch even if it is on already, so that uninstalling
// leaves it on though twill may have had to repair it.
func (h *Host) turnOnForwarding(p *pass, f family) {
	var sideEffects []footprint.Sysctl
	if _, noted := h.record.Sysctl(f.forwarding); !noted && sysctl(f.forwarding) != "1" {
		var names []string
		if f == ipv4 {
			names = append(names, ipv4Conf+"all/accept_redirects")
		}
		for _, link := range confLinks(f) {
			names = append(names, f.conf+link+"/forwarding")
		}
		for _, name := range names {
			sideEffects = append(sideEffects, footprint.Sysctl{Name: name, Was: sysctl(name), With: f.forwarding})
		}
	}
	h.setHostSysctl(p, f.forwarding, "1", sideEffects...)
}

// uplinks returns the host's links by which IPv4 traffic for pods arrives: the
// trusted ones, and that of the default route.
func (h *Host) uplinks() (names []string) {
	if h.want.Trusted != nil {
		names = slices.Clone(h.want.Trusted.Links)
	}
	// This only asks for a route. The address is one that no network has.
	nowhere := netip.MustParseAddr("192.0.2.255")
	routes, _ := netlink.RouteGetWithOptions(nowhere.AsSlice(), &netlink.RouteGetOptions{Mark: model.BypassMark})
	for _, r := range routes {
		names = append(names, h.links.names[r.LinkIndex])
	}
	return names
}
