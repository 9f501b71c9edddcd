package agent

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/hostnet"
	"github.com/twillnet/twill/internal/ipam"
	"github.com/twillnet/twill/internal/links"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/portmap"
	"github.com/twillnet/twill/internal/traverse"
	"github.com/twillnet/twill/internal/wake"
)

// locator follows where the node is: its links, the addresses that it advertises,
// and the port that its router grants.
type locator struct {
	loop *loop
	// mapper is nil if port mapping is off.
	mapper *portmap.Mapper

	// The rest belongs to the loop's goroutine.
	choice     *links.Choice
	advertised []netip.Addr
	// ofServer are the public addresses of a server that runs beside the agent.
	ofServer  []netip.Addr
	mapped    netip.AddrPort
	behindNAT bool
	offers    []links.Offer
	addresses []netip.Addr
	networks  []netip.Prefix
	reaches   map[[2]netip.Addr]reach
}

type reach struct {
	egress model.Egress
	ok     bool
}

func newLocator(l *loop) *locator {
	c := &locator{loop: l, reaches: map[[2]netip.Addr]reach{}}
	if config := l.agent.config; config.PortMapping {
		secret := l.agent.member.probeKey()
		c.mapper = portmap.New(portmap.Options{Port: config.Port, Log: l.log, Secret: secret[:], Changed: func(m portmap.Mapping) {
			l.post(func() { c.mapped = m.External; c.publish() })
		}})
	}
	return c
}

func (c *locator) run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	changed := make(chan struct{}, 1)
	group.Go(func() error { return hostnet.Watch(ctx, func() { wake.Nudge(changed) }) })
	group.Go(func() error {
		followHosts(ctx, c.loop.agent.config.Advertise, func(resolved [][]netip.Addr) {
			addrs := slices.Concat(resolved...)
			c.loop.post(func() { c.advertised = addrs; c.publish() })
		})
		return nil
	})
	if c.mapper != nil {
		group.Go(func() error { c.mapper.Run(ctx); return nil })
	}
	for {
		select {
		case <-ctx.Done():
			return group.Wait()
		case <-changed:
		}
		wake.Nudge(c.loop.agent.state.disturbed)
		if hostLinks, err := hostnet.Links(); err == nil {
			c.loop.post(func() { c.setLinks(hostLinks) })
		} else {
			wake.Nudge(changed)
		}
		time.Sleep(50 * time.Millisecond) // one change is often many events
	}
}

// setLinks follows any change to the host's network, also one of its routes alone.
func (c *locator) setLinks(hostLinks []links.Link) {
	agent := c.loop.agent
	var err error
	c.choice, err = links.Choose(hostLinks, agent.config.Overrides, hostnet.RouteTo)
	agent.reportOnce(problemOverride, "the overrides do not apply", cmp.Or(err, c.choice.Stranded()))
	agent.reportOnce(problemExclusion, "an exclusion has no effect", c.choice.IdleExclusions())
	clear(c.reaches)
	c.publish()
	c.steerMapper()
}

// publish tells path finding and the plan of the node's addresses.
func (c *locator) publish() {
	// kube-proxy may put Service addresses on any link.
	local := traverse.Local{Addresses: slices.DeleteFunc(c.choice.Addresses(), c.insideCluster)}
	offers := slices.DeleteFunc(c.choice.Offers(), func(o links.Offer) bool { return c.insideCluster(o.Addr) })
	if !reflect.DeepEqual(offers, c.offers) {
		c.offers, c.loop.planStale = offers, true
	}
	for _, o := range offers {
		local.Offered = append(local.Offered, o.Addr)
	}
	var inside error
	for _, addr := range c.advertised {
		if c.insideCluster(addr) {
			inside = fmt.Errorf("%s is in the cluster's own ranges: give the address at which the internet reaches this node", addr)
			continue
		}
		local.Public = append(local.Public, model.Candidate{Addr: netip.AddrPortFrom(addr, c.loop.agent.config.Port), Origin: model.OriginAdvertised})
	}
	c.loop.agent.reportOnce(problemAdvertised, "an external address is ignored", inside)
	for _, addr := range c.ofServer {
		local.Public = append(local.Public, model.Candidate{Addr: netip.AddrPortFrom(addr, c.loop.agent.config.Port), Origin: model.OriginAdvertised})
	}
	if c.mapped.IsValid() {
		local.Public = append(local.Public, model.Candidate{Addr: c.mapped, Origin: model.OriginMapped})
	}
	c.loop.machine.SetLocal(time.Now(), local)

	var reserved []ipam.Reserved
	var networks []netip.Prefix
	for _, n := range links.Networks(c.choice.Links()) {
		networks = append(networks, n.Prefix)
		if self := c.loop.view.Nodes[c.loop.self]; !flannel.IsLink(n.Link) || self.Stage == "" && !model.Covers(self.Prefixes(), n.Prefix.Addr()) {
			reserved = append(reserved, ipam.Reserved{Prefix: n.Prefix, What: "the network on " + n.Link})
		}
	}
	if !slices.Equal(networks, c.networks) || !slices.Equal(local.Addresses, c.addresses) {
		c.networks, c.addresses, c.loop.planStale = networks, local.Addresses, true
		wake.Nudge(c.loop.usageStale)
	}
	// Joining refuses this. A network that comes later is no reason to stop the pods.
	c.loop.agent.reportOnce(problemOverlap, "a network of this host is hidden by the pods", ipam.CheckOverlap(c.loop.view.Ranges.Pods, reserved))
}

// followOwnServer offers peers the addresses at which they may be reaching this host
// already. Behind a cloud's 1:1 NAT, that server cannot see which it is.
func (c *locator) followOwnServer(addrs []netip.AddrPort) {
	const most = 4
	c.ofServer = nil
	for _, a := range addrs {
		if addr := a.Addr(); model.IsPublic(addr) && !c.insideCluster(addr) && len(c.ofServer) < most && len(c.loop.agent.config.Advertise) == 0 {
			c.ofServer = append(c.ofServer, addr)
		}
	}
	c.publish()
}

func (c *locator) insideCluster(addr netip.Addr) bool {
	return model.Covers(c.loop.view.Ranges.Pods, addr) || model.Covers(c.loop.view.Ranges.Services, addr)
}

// reach is the choice's Egress, remembered until the host's network changes.
func (c *locator) reach(source, remote netip.Addr) (model.Egress, bool) {
	const maxRemembered = 4096
	if pods := c.loop.view.Ranges.Pods; model.Covers(pods, remote) || model.Covers(pods, source) {
		return model.Egress{}, false // no tunnel inside itself
	}
	key := [2]netip.Addr{source, remote}
	r, known := c.reaches[key]
	if !known {
		if len(c.reaches) >= maxRemembered {
			clear(c.reaches)
		}
		r.egress, r.ok = c.choice.Egress(source, remote)
		c.reaches[key] = r
	}
	return r.egress, r.ok
}

func (c *locator) isVPN(link string) bool {
	return slices.ContainsFunc(c.choice.Links(), func(l links.Link) bool { return l.Name == link && l.Kind == links.VPN })
}

// followPresence maps a port only where a server has seen a NAT.
func (c *locator) followPresence(p model.Presence) {
	c.behindNAT = p.NAT != model.NATNone && slices.ContainsFunc(p.Candidates, func(candidate model.Candidate) bool {
		return candidate.Addr.Addr().Is4() && candidate.Origin != model.OriginLocal
	})
	if c.steerMapper(); c.mapper != nil && c.mapped.IsValid() && !slices.ContainsFunc(p.Candidates, func(candidate model.Candidate) bool {
		return candidate.Origin == model.OriginObserved && candidate.Addr.Addr() == c.mapped.Addr()
	}) {
		c.mapper.Recheck()
	}
}

func (c *locator) steerMapper() {
	if c.mapper == nil {
		return
	}
	var route portmap.Route
	if c.behindNAT {
		// Nothing is sent to this address: it stands for the internet in a route look-up.
		if out, ok := hostnet.RouteTo(netip.Addr{}, netip.AddrFrom4([4]byte{192, 0, 2, 1})); ok && out.Gateway.Is4() {
			route = portmap.Route{Gateway: out.Gateway, Local: out.Source}
		}
	}
	c.mapper.SetRoute(route)
}
