package hostnet

import (
	"errors"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"go4.org/netipx"

	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/plan"
)

const (
	// activeFor is twice the time between the agent's readings.
	activeFor = time.Second
	// maxActive bounds the memory that a scanning pod can take, and the cost of a reading.
	maxActive = 8192
)

var table = &nftables.Table{Name: model.FirewallTable, Family: nftables.TableFamilyINet}

// guards is what twill's table should hold.
type guards struct {
	shape shape
	// prefixes holds the sets of addresses by name, both families together.
	prefixes     map[string][]netip.Prefix
	links        []string
	carried      map[netip.Addr]netip.Addr
	carriedPorts []uint16
	redirects    plan.Redirects
}

func guardsFor(want plan.Host, l linkTable) guards {
	g := guards{prefixes: map[string][]netip.Prefix{setPods: want.PodRanges, setBlocks: want.Blocks}}
	g.shape.mesh4, g.shape.mesh6 = want.Source(hostPrefix(netip.IPv4Unspecified())), want.Source(hostPrefix(netip.IPv6Unspecified()))
	g.carried, g.carriedPorts, g.shape.carries = want.Carried, want.CarriedPorts, len(want.CarriedPorts) > 0
	g.shape.flannel = flannelShape{runs: want.Stage.HasFlannel(), standby: want.Stage == model.StageStandby, bridge: want.Stage.HasFlannel() || l.bridge.link != nil}
	g.redirects = plan.Redirects{}
	maps.Copy(g.redirects, want.Doors)
	maps.Copy(g.redirects, want.Detours)
	g.shape.redirects = len(g.redirects) > 0
	if t := want.Trusted; t != nil {
		wrapped := func(f family) bool { return wantsVXLAN(t, f) && l.own[f.vxlanLink] != nil }
		g.shape.trust = trustShape{on: true, port: t.VXLANPort, vni: t.VNI, vxlan4: wrapped(ipv4), vxlan6: wrapped(ipv6)}
		var addrs, routed, blocks, probes []netip.Prefix
		for _, n := range t.Neighbours {
			addrs, blocks = append(addrs, hostPrefix(n.Addr)), append(blocks, n.Blocks...)
			if !n.OnLink {
				routed = append(routed, hostPrefix(n.Addr))
			}
			for _, addr := range append([]netip.Addr{n.NativeAddr}, n.VXLANAddrs...) {
				if addr.IsValid() {
					probes = append(probes, hostPrefix(addr))
				}
			}
		}
		maps.Copy(g.prefixes, map[string][]netip.Prefix{setTrusted: t.Ranges, setNeighbours: addrs, setRouted: routed, setNeighbourBlocks: blocks, setProbes: probes})
		g.links, g.prefixes[setWards], g.prefixes[setStandIns] = t.Links, t.Wards, nil
		for addr := range want.Carried {
			if model.Covers(t.Wards, addr) {
				g.prefixes[setStandIns] = append(g.prefixes[setStandIns], hostPrefix(addr))
			}
		}
	}
	return g.widened(guards{})
}

// widened returns guards that also let through what old did. Its sets are in order, without repeats.
func (g guards) widened(old guards) guards {
	wide := guards{shape: g.shape, prefixes: map[string][]netip.Prefix{}, carried: g.carried, carriedPorts: g.carriedPorts, redirects: g.redirects}
	if !g.shape.trust.on {
		wide.shape.trust = old.shape.trust
	}
	wide.shape.flannel.runs = g.shape.flannel.runs || old.shape.flannel.runs
	for _, sets := range []map[string][]netip.Prefix{g.prefixes, old.prefixes} {
		for name := range sets {
			wide.prefixes[name] = outermost(slices.Concat(g.prefixes[name], old.prefixes[name]))
		}
	}
	wide.links = slices.Compact(slices.Sorted(slices.Values(slices.Concat(g.links, old.links))))
	return wide
}

// outermost leaves out the prefixes that lie in another. It does not join those that
// touch, so that one which comes or goes disturbs no other.
func outermost(prefixes []netip.Prefix) (kept []netip.Prefix) {
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	for _, p := range prefixes {
		if len(kept) == 0 || !kept[len(kept)-1].Overlaps(p) {
			kept = append(kept, p)
		}
	}
	return kept
}

// member is a key of a set or, with end, an interval. In a map it has a value.
type member struct{ key, end, value string }

type filledSet struct {
	set     *nftables.Set
	members map[member]bool
}

// sets returns the sets that twill fills, by name.
func (g guards) sets() map[string]filledSet {
	sets := map[string]filledSet{}
	for base, prefixes := range g.prefixes {
		for _, f := range families {
			set := &nftables.Set{Table: table, Name: f.setName(base), KeyType: f.keyType, Interval: base != setNeighbours && base != setRouted && base != setProbes}
			members := map[member]bool{}
			for _, p := range prefixes {
				m := member{key: string(p.Masked().Addr().AsSlice())}
				if set.Interval {
					m.end = string(netipx.PrefixLastIP(p).Next().AsSlice()) // empty at the end of all addresses
				}
				if f.holds(p.Addr()) {
					members[m] = true
				}
			}
			sets[set.Name] = filledSet{set, members}
		}
	}
	if g.shape.trust.on {
		members := map[member]bool{}
		for _, link := range g.links {
			members[member{key: string(linkName(link))}] = true
		}
		sets[setLinks] = filledSet{&nftables.Set{Table: table, Name: setLinks, KeyType: nftables.TypeIFName, KeyByteOrder: binaryutil.NativeEndian}, members}
	}
	if g.shape.carries {
		g.addCarried(sets)
	}
	if g.shape.redirects {
		addRedirects(sets, g.redirects)
	}
	return sets
}

func (g guards) addCarried(sets map[string]filledSet) {
	sets[setCarriedPorts] = filledSet{&nftables.Set{Table: table, Name: setCarriedPorts, KeyType: nftables.TypeInetService}, map[member]bool{}}
	for _, port := range g.carriedPorts {
		sets[setCarriedPorts].members[member{key: string(binaryutil.BigEndian.PutUint16(port))}] = true
	}
	for _, f := range families {
		name := f.setName(mapCarried)
		sets[name] = filledSet{&nftables.Set{Table: table, Name: name, KeyType: f.keyType, IsMap: true, DataType: f.keyType}, map[member]bool{}}
	}
	for from, to := range g.carried {
		sets[familyOf(from).setName(mapCarried)].members[member{key: string(from.AsSlice()), value: string(to.AsSlice())}] = true
	}
}

// send queues the members that other lacks, in messages of a size that netlink can take.
func (s filledSet) send(other filledSet, queue func(*nftables.Set, []nftables.SetElement) error) error {
	var errs []error
	members := slices.DeleteFunc(slices.Collect(maps.Keys(s.members)), func(m member) bool { return other.members[m] })
	for chunk := range slices.Chunk(members, 256) {
		var elements []nftables.SetElement
		for _, m := range chunk {
			if elements = append(elements, nftables.SetElement{Key: []byte(m.key), Val: []byte(m.value)}); m.end != "" {
				elements = append(elements, nftables.SetElement{Key: []byte(m.end), IntervalEnd: true})
			}
		}
		errs = append(errs, queue(s.set, elements))
	}
	return errors.Join(errs...)
}

func (s filledSet) holds(elements []element) bool {
	missing := map[element]bool{}
	for m := range s.members {
		if missing[element{key: m.key, value: m.value}] = true; m.end != "" {
			missing[element{key: m.end, end: true}] = true
		}
	}
	return len(elements) == len(missing) && !slices.ContainsFunc(elements, func(e element) bool { return !missing[e] })
}

// firewall owns twill's nftables table.
type firewall struct {
	reader nftReader
	// writer stays open, as closing it would wait for the kernel to clean up after a transaction.
	writer *nftables.Conn

	// want is what was written last, and digest how the kernel told it then.
	want   guards
	digest string
	// checked is the generation at which the table was last found intact.
	checked uint32
}

func (f *firewall) close() {
	f.reader.close()
	if f.writer != nil {
		_ = f.writer.CloseLasting()
		f.writer = nil
	}
}

func (f *firewall) apply(p *pass, want guards) {
	const what = "the firewall table"
	intact, err := f.intact()
	switch {
	case !p.read(what, err):
	case !intact || want.shape != f.want.shape:
		p.did(RepairFirewall, what, f.rebuild(want))
	case !reflect.DeepEqual(want, f.want):
		p.did(RepairFirewall, what, f.update(want))
	}
}

func (f *firewall) intact() (bool, error) {
	if f.digest == "" {
		return false, nil
	}
	generation, err := f.reader.generation()
	if err != nil || generation == f.checked {
		return err == nil, err
	}
	if digest, err := f.reader.digest(); err != nil || digest != f.digest {
		return false, err
	}
	for name, s := range f.want.sets() {
		if elements, err := f.reader.elements(table, name); err != nil || !s.holds(elements) {
			return false, err
		}
	}
	f.checked = generation
	return true, nil
}

// update changes the sets in place.
func (f *firewall) update(want guards) error {
	old := f.want.sets()
	return f.commit(want, func(conn *nftables.Conn) error {
		var errs []error
		for name, s := range want.sets() {
			errs = append(errs, old[name].send(s, conn.SetDeleteElements), s.send(old[name], conn.SetAddElements))
		}
		return errors.Join(errs...)
	})
}

// rebuild replaces the table. It does so again if another program wrote before the
// digest was taken, which might then vouch for that program's changes.
func (f *firewall) rebuild(want guards) error {
	for range 3 {
		before, err := f.reader.generation()
		if err == nil {
			err = f.commit(want, want.build)
		}
		if err == nil {
			f.digest, err = f.reader.digest()
		}
		if err != nil {
			return err
		}
		if after, err := f.reader.generation(); err != nil || after == before+1 {
			return err
		}
	}
	return nil
}

// newWriter returns a connection that stays open.
func newWriter(options ...nftables.SockOption) (*nftables.Conn, error) {
	// A transaction, and all the answers to it, must each fit the socket's buffer.
	const room = 16 << 20
	roomy := func(c *netlink.Conn) error { return errors.Join(c.SetWriteBuffer(room), c.SetReadBuffer(room)) }
	return nftables.New(nftables.AsLasting(), nftables.WithSockOptions(append(options, roomy)...))
}

// commit makes one transaction, so that no packet sees the table half changed.
func (f *firewall) commit(want guards, queue func(*nftables.Conn) error) (err error) {
	if f.writer == nil {
		if f.writer, err = newWriter(); err != nil {
			return err
		}
	}
	if err = queue(f.writer); err == nil {
		err = f.writer.Flush()
	}
	if err != nil {
		f.close()
		f.digest = ""
		return err
	}
	f.want = want
	return nil
}

func (g guards) build(conn *nftables.Conn) error {
	conn.AddTable(table)
	conn.DelTable(table)
	conn.AddTable(table)
	sets := g.sets()
	if g.shape.trust.on {
		for _, f := range families {
			sets[f.setName(setActive)] = filledSet{set: f.recentSet(table, setActive, activeFor)}
		}
	}
	var errs []error
	for i, name := range slices.Sorted(maps.Keys(sets)) {
		sets[name].set.ID = uint32(i + 1)
		errs = append(errs, conn.AddSet(sets[name].set, nil), sets[name].send(filledSet{}, conn.SetAddElements))
	}
	addChains(conn, table, g.shape.chains())
	return errors.Join(errs...)
}

// recentSet holds the addresses that a rule has noted lately.
func (f family) recentSet(table *nftables.Table, name string, lasts time.Duration) *nftables.Set {
	return &nftables.Set{Table: table, Name: f.setName(name), KeyType: f.keyType, Dynamic: true, HasTimeout: true, Timeout: lasts, Size: maxActive}
}

func addChains(conn *nftables.Conn, table *nftables.Table, chains []chain) {
	for _, c := range chains {
		conn.AddChain(&nftables.Chain{Table: table, Name: c.name, Type: c.kind, Hooknum: c.hook, Priority: &c.priority})
	}
	for _, c := range chains {
		for _, r := range c.rules {
			conn.AddRule(r.in(&nftables.Chain{Table: table, Name: c.name}))
		}
	}
}

func (r rule) in(chain *nftables.Chain) *nftables.Rule {
	out := &nftables.Rule{Table: chain.Table, Chain: chain, Exprs: r.exprs}
	if r.why != "" {
		out.UserData = userdata.AppendString(nil, userdata.TypeComment, r.why)
	}
	return out
}
