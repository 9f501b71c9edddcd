package hostnet

import (
	"encoding/binary"
	"errors"
	"fmt"
	"sync"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	rtnetlink "github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/policy"
	"github.com/twillnet/twill/internal/tally"
)

// This file reads what the kernel counts for twill: in its rules, and on its links.

// An account is where the growth of one of the kernel's counters goes.
type account func(*tally.Totals, tally.Count)

func dropped(reason tally.Reason) account {
	return func(t *tally.Totals, c tally.Count) { t.Dropped[reason] += c.Packets }
}

func sent(way tally.Way) account {
	return func(t *tally.Totals, c tally.Count) { t.Sent[way].Add(c) }
}

func received(way tally.Way) account {
	return func(t *tally.Totals, c tally.Count) { t.Received[way].Add(c) }
}

// countedChains says what the counters in a chain's rules mean: in those that drop, and in the others.
var countedChains = []struct {
	table         *nftables.Table
	name          string
	drops, passes account
}{
	{table, "arriving", dropped(tally.Outsider), received(tally.Native)},
	{table, "from_pod", dropped(tally.SpoofedByPod), nil},
	{table, "from_tunnel", dropped(tally.ForeignDestination), nil},
	{table, "from_vxlan", dropped(tally.VXLANStray), nil},
	{table, "to_vxlan", dropped(tally.VXLANStray), nil},
	{table, "passing_vxlan", dropped(tally.VXLANForged), nil},
	{table, "to_vxlan_port", dropped(tally.VXLANForged), nil},
	{table, "from_neighbour", dropped(tally.VXLANForged), nil},
	{table, "wrapped", dropped(tally.VXLANOffLink), nil},
	{table, "leaving", dropped(tally.Cleartext), sent(tally.Native)},
	{steeringTable, chainSending, nil, sent(tally.Direct)},
	{steeringTable, "shared_port", nil, received(tally.Direct)},
	{steeringTable, "receiving", dropped(tally.PrivatePort), nil},
	{podTable, "hostports_loopback", dropped(tally.PrivatePort), nil},
}

// Counters turns the kernel's counters, which go with their pod, table or link, into totals that
// only grow. The zero Counters is ready for use, and safe for concurrent use.
type Counters struct {
	mu     sync.Mutex
	last   map[string]tally.Count
	totals tally.Totals
}

// A reading is of one counter, whose name is not used again once it has gone.
type reading struct {
	name    string
	count   tally.Count
	account account
}

// AddTo reads the counters. After an error, it adds the totals as they last were.
func (c *Counters) AddTo(t *tally.Totals) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	var r nftReader
	defer r.close()
	rules, rulesErr := r.ruleCounters()
	policies, policiesErr := r.policyCounters()
	links, linksErr := linkCounters()
	err := errors.Join(rulesErr, policiesErr, linksErr)
	if err == nil {
		c.take(rules, policies, links)
	}
	t.Add(c.totals)
	return err
}

func (c *Counters) take(lists ...[]reading) {
	last := c.last
	c.last = map[string]tally.Count{}
	for _, list := range lists {
		for _, r := range list {
			growth := r.count
			if before := last[r.name]; growth.Packets >= before.Packets && growth.Bytes >= before.Bytes { // or else it has been reset
				growth.Packets, growth.Bytes = growth.Packets-before.Packets, growth.Bytes-before.Bytes
			}
			r.account(&c.totals, growth)
			c.last[r.name] = r.count
		}
	}
}

// Attributes that package unix lacks.
const nftaTableHandle, nftaObjHandle = 4, 6

// incarnation tells a table from the earlier ones of its name, whose rules had the same handles.
func (r *nftReader) incarnation(t *nftables.Table) (handle []byte, err error) {
	tables, err := r.get(unix.NFT_MSG_GETTABLE, 0, t.Family, t.Name)
	for _, o := range tables {
		handle = attribute(o.attrs, nftaTableHandle)
	}
	return handle, err
}

func (r *nftReader) ruleCounters() (readings []reading, _ error) {
	for _, c := range countedChains {
		incarnation, tableErr := r.incarnation(c.table)
		rules, err := r.get(unix.NFT_MSG_GETRULE, netlink.Dump, c.table.Family, c.table.Name, c.name)
		if err := errors.Join(tableErr, err); err != nil {
			return nil, fmt.Errorf("read the counters of the table %s: %w", c.table.Name, err)
		}
		for _, o := range rules {
			counter, to := []byte(nil), c.passes
			for _, e := range attributes(attribute(o.attrs, unix.NFTA_RULE_EXPRESSIONS)) {
				switch kind, data := text(attribute(e, unix.NFTA_EXPR_NAME)), attribute(e, unix.NFTA_EXPR_DATA); {
				case kind == "counter":
					counter = data
				case kind == "immediate" && nftObject{attrs: data}.is(nfDrop, unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT, unix.NFTA_VERDICT_CODE):
					to = c.drops
				}
			}
			if counter != nil && to != nil {
				readings = append(readings, reading{fmt.Sprintf("%s %x %x", c.table.Name, incarnation, attribute(o.attrs, unix.NFTA_RULE_HANDLE)), countIn(counter), to})
			}
		}
	}
	return readings, nil
}

const nfDrop = 0

var policyReasons = map[policy.Direction]tally.Reason{policy.Ingress: tally.PolicyIngress, policy.Egress: tally.PolicyEgress}

func (r *nftReader) policyCounters() (readings []reading, _ error) {
	incarnation, tableErr := r.incarnation(podTable)
	objects, err := r.get(unix.NFT_MSG_GETOBJ, netlink.Dump, podTable.Family, podTable.Name)
	if err := errors.Join(tableErr, err); err != nil {
		return nil, fmt.Errorf("read the policies' counters: %w", err)
	}
	for _, o := range objects {
		_, direction := parseCounterName(o.text(unix.NFTA_OBJ_NAME))
		if reason, known := policyReasons[direction]; known && o.text(unix.NFTA_OBJ_TABLE) == podTable.Name {
			name := fmt.Sprintf("%s %x %x", o.text(unix.NFTA_OBJ_NAME), incarnation, attribute(o.attrs, nftaObjHandle))
			readings = append(readings, reading{name, countIn(attribute(o.attrs, unix.NFTA_OBJ_DATA)), dropped(reason)})
		}
	}
	return readings, nil
}

func countIn(counter []byte) tally.Count {
	number := func(kind uint16) uint64 {
		if b := attribute(counter, kind); len(b) == 8 {
			return binary.BigEndian.Uint64(b)
		}
		return 0
	}
	return tally.Count{Packets: number(unix.NFTA_COUNTER_PACKETS), Bytes: number(unix.NFTA_COUNTER_BYTES)}
}

func linkCounters() (readings []reading, _ error) {
	for _, name := range ownNames {
		link, err := rtnetlink.LinkByName(name)
		if errors.As(err, new(rtnetlink.LinkNotFoundError)) || err == nil && link.Attrs().Statistics == nil {
			continue
		} else if err != nil {
			return nil, fmt.Errorf("read the counters of the link %s: %w", name, err)
		}
		s, id := link.Attrs().Statistics, fmt.Sprint("link ", link.Attrs().Index)
		if name == model.TunnelLink {
			readings = append(readings, reading{id, tally.Count{Packets: s.RxErrors + s.RxDropped + s.TxErrors + s.TxDropped}, dropped(tally.TunnelLink)})
			continue
		}
		readings = append(readings,
			reading{id + " out", tally.Count{Packets: s.TxPackets, Bytes: s.TxBytes}, sent(tally.VXLAN)},
			reading{id + " in", tally.Count{Packets: s.RxPackets, Bytes: s.RxBytes}, received(tally.VXLAN)})
	}
	return readings, nil
}
