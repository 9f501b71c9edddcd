package hostnet

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"github.com/twillnet/twill/internal/footprint"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/plan"
)

// The kinds of repair, as status and the log name them.
const (
	RepairLink      = "link"
	RepairAddress   = "address"
	RepairRoute     = "route"
	RepairNeighbour = "neighbour"
	RepairRule      = "rule"
	RepairFirewall  = "firewall"
	RepairForward   = "forward"
	RepairSysctl    = "sysctl"
)

// Host makes the host's network match a plan, and keeps it so. It is for one goroutine.
type Host struct {
	record   *footprint.Record
	repaired func(kind, what string)

	want      plan.Host
	firewall  firewall
	admission admission
	news      news
	kernel    socket
	links     linkTable
	// routes is what the routing tables are believed to hold.
	routes map[routeKey]route

	// last is the latest pass, or nil before the first.
	last *pass
	// stirred says that the kernel has announced a change since Stirred was called.
	stirred bool
}

// A pass is one round of making the host match.
type pass struct {
	// changes holds an example of each kind of change that was made.
	changes  map[string]string
	failures []error
	// broken says that a failure keeps pods from working at all.
	broken bool
}

// did notes the outcome of a change, and reports whether it was made.
func (p *pass) did(kind, what string, err error) bool {
	if err != nil {
		p.failures = append(p.failures, fmt.Errorf("set up %s: %w", what, err))
		return false
	}
	if p.changes == nil {
		p.changes = map[string]string{}
	}
	p.changes[kind] = what
	return true
}

// read notes the outcome of reading something, and reports whether that worked.
func (p *pass) read(what string, err error) bool {
	if err != nil {
		p.failures = append(p.failures, fmt.Errorf("read %s: %w", what, err))
	}
	return err == nil
}

// essential runs a step that pods cannot do without, and reports whether it worked.
func (p *pass) essential(step func()) bool {
	before := len(p.failures)
	step()
	p.broken = p.broken || len(p.failures) > before
	return len(p.failures) == before
}

// err keeps many failures, which mostly share the first one's cause, to one line.
func (p *pass) err() error {
	if len(p.failures) > 1 {
		return fmt.Errorf("%w (and %d more failures)", p.failures[0], len(p.failures)-1)
	}
	return errors.Join(p.failures...)
}

// NewHost returns a Host that notes the sysctls that it changes in record, and calls
// repaired when it has undone what other software did. The caller must Close it.
func NewHost(record *footprint.Record, repaired func(kind, what string)) *Host {
	return &Host{record: record, repaired: repaired}
}

// Close releases the sockets. The host stays as it is.
func (h *Host) Close() {
	h.firewall.close()
	h.admission.reader.close()
	h.news.close()
	h.kernel.close()
}

// Usable reports whether pods work, as they may despite an error from Apply.
func (h *Host) Usable() bool { return h.last != nil && !h.last.broken }

// Stirred reports whether the kernel has announced a change since the last call.
func (h *Host) Stirred() bool {
	stirred := h.stirred
	h.stirred = false
	return stirred
}

// Apply changes what differs from want. One part that fails does not hold up the others.
func (h *Host) Apply(want plan.Host) error {
	p := new(pass)
	sameButRoutes := h.want
	sameButRoutes.Routes, sameButRoutes.Open, sameButRoutes.Revision = want.Routes, want.Open, want.Revision
	untieFlows(p, h.want.Routes, want)
	if h.last != nil && len(h.last.failures) == 0 && reflect.DeepEqual(sameButRoutes, want) {
		h.want = want
		h.writeRoutes(p, h.wantedRoutes(p))
	} else {
		if h.last != nil {
			_ = h.Verify() // so that damage is counted; what it fails at is tried again below
		}
		carried, detours := h.want.Carried, h.want.Detours
		h.want = want
		h.converge(p)
		h.redirectFlows(carried)
		h.resetStranded(detours)
	}
	h.last = p
	return p.err()
}

// Replan is Apply for when the plan stands, and twill itself has changed what it rests on.
func (h *Host) Replan() error {
	h.last = new(pass)
	h.converge(h.last)
	return h.last.err()
}

// Verify undoes what other software has done since Apply. While the kernel has
// announced nothing, it reads only what the kernel never announces.
func (h *Host) Verify() error {
	p := new(pass)
	announced, bridged := h.news.any(h.links), h.links.bridge.link != nil
	h.stirred = h.stirred || announced
	if announced || len(h.last.failures) > 0 {
		h.converge(p)
	} else {
		p.essential(func() { h.firewall.apply(p, h.firewall.want) })
		for _, link := range h.links.own {
			h.linkSysctls(p, link.Attrs().Name)
		}
		h.keepAdvertisements(p)
		h.admission.apply(p)
	}
	// When a part starts or stops failing, as when a cable is pulled, the changes are twill's own.
	// So are those that follow flannel's bridge.
	if len(p.failures) == len(h.last.failures) && bridged == (h.links.bridge.link != nil) {
		for _, kind := range slices.Sorted(maps.Keys(p.changes)) {
			h.repaired(kind, p.changes[kind])
		}
	}
	h.last = p
	return p.err()
}

// converge reads everything back, and changes what differs.
//
// The guards go up before a link does, forwarding is turned on or anything is
// routed, so that pod traffic has no moment in which to leave in the clear. Until
// the routes have moved, both the old plan's traffic and the new one's is let through.
func (h *Host) converge(p *pass) {
	if !p.essential(func() { p.read("the kernel's announcements", h.news.listen()) }) || !p.essential(func() { h.findLinks(p) }) {
		return
	}
	h.makeVXLANLinks(p)
	guards := guardsFor(h.want, h.links)
	if !p.essential(func() { h.firewall.apply(p, guards.widened(h.firewall.want)) }) {
		return
	}
	p.essential(func() { h.forward(p) })
	h.flannelSysctls(p)
	p.essential(func() { h.setUpLink(p, h.tunnelSpec()) })
	for _, spec := range h.vxlanSpecs() {
		if h.links.own[spec.name] != nil {
			h.setUpLink(p, spec)
		}
	}
	stale := h.addNeighbours(p)
	h.convergeRoutes(p)
	p.essential(func() { h.convergeRules(p) })
	removeNeighbours(p, stale)
	h.removeUnwantedLinks(p)
	p.essential(func() { h.firewall.apply(p, guards) })
	h.admission.apply(p)
}

// has reports whether the node has a mesh address of a family.
func (h *Host) has(f family) bool { return slices.ContainsFunc(h.want.Addresses, f.holds) }

func (h *Host) neighbours() []plan.Neighbour {
	if h.want.Trusted == nil {
		return nil
	}
	return h.want.Trusted.Neighbours
}

func (h *Host) tunnelSpec() linkSpec {
	spec := linkSpec{name: model.TunnelLink, mtu: h.want.MTU, addrs: slices.Concat(h.want.Addresses, h.want.Lingering)}
	if h.want.Trusted != nil {
		spec.probeAddrs = h.want.Trusted.ProbeAddrs
	} else if h.want.Stage == model.StageSwitched || h.want.Stage == model.StageFinished {
		// The host's older connections to pods have these from flannel's link. WireGuard's goes as soon as flanneld stops.
		for _, block := range model.FirstBlocks(h.want.Blocks) {
			spec.probeAddrs = append(spec.probeAddrs, block.Addr())
		}
	}
	return spec
}

func hostPrefix(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }
