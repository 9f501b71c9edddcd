package hostnet

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/twillnet/twill/internal/model"
)

// tableOwner is NFT_TABLE_F_OWNER, of Linux 5.12. Such a table lasts exactly as long
// as the socket that made it, and no other program can change or flush it.
const tableOwner = 2

var steeringTable = &nftables.Table{Name: model.SteeringTable, Family: nftables.TableFamilyINet}

// SteeringConfig names the sockets that share one port, and what the agent must hear of.
type SteeringConfig struct {
	// Port is the kernel WireGuard's, and the only one that other hosts see.
	Port uint16
	// AgentPort gets all that the kernel is not to. ProxyPort is only for this host.
	AgentPort, ProxyPort uint16
	// Packets of these sizes that enter the tunnel are noted for LastNested.
	LeastNested, MostNested int
}

// Endpoints maps each address that the kernel may talk to, to the source address to
// use for it. The zero address leaves that choice to the kernel.
type Endpoints map[netip.AddrPort]netip.Addr

// Steering shares the kernel WireGuard's port with the agent. The kernel gets only
// WireGuard messages from the endpoints that twill has chosen, so it has nowhere
// to roam to. Once the agent has gone it gets everything, as it would without twill.
// A Steering is for one goroutine.
type Steering struct {
	config SteeringConfig
	reader nftReader
	// writer is nil while there is no table.
	writer    *nftables.Conn
	endpoints Endpoints
}

// NewSteering changes nothing until Apply. The caller must Close the result.
func NewSteering(config SteeringConfig) *Steering { return &Steering{config: config} }

// Close removes the table.
func (s *Steering) Close() {
	s.reader.close()
	if s.writer != nil {
		s.writer.DelTable(steeringTable)
		_ = s.writer.Flush()
		s.forget()
	}
}

func (s *Steering) forget() {
	_ = s.writer.CloseLasting()
	s.writer = nil
}

// Lost reports whether another program has removed the table, as it can on an old
// kernel. The next Apply then makes it again.
func (s *Steering) Lost() bool {
	found, err := s.reader.get(unix.NFT_MSG_GETTABLE, 0, steeringTable.Family, steeringTable.Name)
	lost := err == nil && len(found) == 0 && s.writer != nil
	if lost {
		s.forget()
	}
	return lost
}

// Apply sets the endpoints, in one transaction.
func (s *Steering) Apply(want Endpoints) error {
	var err error
	if s.writer == nil {
		err = s.build(want)
	} else if !maps.Equal(s.endpoints, want) {
		err = s.update(want)
	}
	switch {
	case err == nil:
		s.endpoints = maps.Clone(want)
		return nil
	case s.writer != nil:
		s.forget()
	}
	return fmt.Errorf("set up the firewall table %s: %w", steeringTable.Name, err)
}

func (s *Steering) update(want Endpoints) error {
	if err := errors.Join(s.endpoints.send(want, s.writer.SetDeleteElements, false), want.send(s.endpoints, s.writer.SetAddElements, true)); err != nil {
		return err
	}
	return s.writer.Flush()
}

// addOwnedTable does without an owner where the kernel knows none. The library cannot give one.
func addOwnedTable(raw *netlink.Conn, table *nftables.Table) error {
	add := func(flags uint32) error {
		return commitRaw(raw, unix.NFT_MSG_NEWTABLE, appendAttribute(nftRequest(table.Family, table.Name), unix.NFTA_TABLE_FLAGS, binary.BigEndian.AppendUint32(nil, flags)))
	}
	err := add(tableOwner)
	if errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EINVAL) {
		err = add(0)
	}
	return err
}

// build starts to steer only once the endpoints are in place.
func (s *Steering) build(want Endpoints) (err error) {
	var raw *netlink.Conn
	if s.writer, err = newWriter(func(c *netlink.Conn) error { raw = c; return nil }); err != nil {
		return err
	}
	s.writer.DelTable(steeringTable)
	if err := s.writer.Flush(); errors.Is(err, unix.EPERM) {
		return errTunnelBusy
	}
	if err := addOwnedTable(raw, steeringTable); err != nil {
		return err
	}
	s.endpoints = nil
	if err := errors.Join(s.config.build(s.writer), s.update(want)); err != nil {
		return err
	}
	rule, err := s.config.sourceRule6()
	if err != nil {
		return err
	}
	return commitRaw(raw, unix.NFT_MSG_NEWRULE, rule)
}

// commitRaw makes a transaction of one request.
func commitRaw(conn *netlink.Conn, kind netlink.HeaderType, body []byte) error {
	const flags = netlink.Request | netlink.Acknowledge | netlink.Create | netlink.Append
	bracket := []byte{0, unix.NFNETLINK_V0, 0, unix.NFNL_SUBSYS_NFTABLES}
	_, err := conn.SendMessages([]netlink.Message{
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_BEGIN, Flags: netlink.Request}, Data: bracket},
		{Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | kind, Flags: flags}, Data: body},
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_END, Flags: netlink.Request}, Data: bracket},
	})
	if err == nil {
		_, err = conn.Receive()
	}
	return err
}

func steeringHasOwner() bool {
	var r nftReader
	defer r.close()
	tables, _ := r.get(unix.NFT_MSG_GETTABLE, 0, steeringTable.Family, steeringTable.Name) // what cannot be read has none
	return len(tables) == 1 && tables[0].is(tableOwner, unix.NFTA_TABLE_FLAGS)
}

// send queues the entries that other lacks or has differently.
func (e Endpoints) send(other Endpoints, queue func(*nftables.Set, []nftables.SetElement) error, withValues bool) error {
	elements := map[string][]nftables.SetElement{}
	for remote, source := range e {
		f, key := familyOf(remote.Addr()), append(binary.BigEndian.AppendUint16(remote.Addr().AsSlice(), remote.Port()), 0, 0)
		otherSource, shared := other[remote]
		if name := f.setName(setEndpoints); !shared {
			elements[name] = append(elements[name], nftables.SetElement{Key: key})
		}
		if name, pin := f.setName(mapSources), (nftables.SetElement{Key: key}); source.IsValid() && source != otherSource {
			if withValues {
				pin.Val = source.AsSlice()
			}
			elements[name] = append(elements[name], pin)
		}
	}
	var errs []error
	for name, all := range elements {
		for chunk := range slices.Chunk(all, 256) {
			errs = append(errs, queue(&nftables.Set{Table: steeringTable, Name: name}, chunk))
		}
	}
	return errors.Join(errs...)
}

// Destinations returns the addresses that the tunnel has taken packets for in about the last second.
func (s *Steering) Destinations() ([]netip.Addr, error) {
	return s.reader.addresses(steeringTable, setActive)
}

// LastNested returns when the tunnel last took a packet of the noted sizes for one of
// the addresses, or zero. It may be called from any goroutine.
func LastNested(addrs []netip.Addr) (last time.Time) {
	// The kernel counts in ticks, so the time is rounded up by the longest there is.
	const tick = 10 * time.Millisecond
	var r nftReader
	defer r.close()
	for _, addr := range addrs {
		if left, found := r.timeLeft(steeringTable, familyOf(addr).setName(setNested), addr.AsSlice()); found {
			if at := time.Now().Add(left - nestedFor + tick); at.After(last) {
				last = at
			}
		}
	}
	return last
}
