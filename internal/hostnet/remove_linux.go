package hostnet

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/twillnet/twill/internal/footprint"
	"github.com/twillnet/twill/internal/hostnet/podlink"
	"github.com/twillnet/twill/internal/model"
)

func (r *Removal) note(kind, name string, err error) error {
	if err != nil {
		return fmt.Errorf("undo the %s %s: %w", kind, name, err)
	}
	r.Removed = append(r.Removed, Removed{kind, name})
	return nil
}

// Remove takes all that is twill's out of the host's network. It may be repeated.
// The firewall table goes last, so that nothing leaves in the clear meanwhile.
func Remove(record *footprint.Record) (r Removal, err error) {
	var kernel socket
	defer kernel.close()
	if err := removeLinks(&r); err != nil {
		return r, err
	}
	if err := removeRouting(&kernel, &r); err != nil {
		return r, err
	}
	return r, errors.Join(restoreSysctls(record, &r), removeAdmissions(&r), removeSteering(&r), removeTable(&r, podTable), removeTable(&r, table))
}

func removeLinks(r *Removal) error {
	all, err := podlink.WholeDump(netlink.LinkList)
	if err != nil {
		return fmt.Errorf("list the links: %w", err)
	}
	if slices.ContainsFunc(all, func(link netlink.Link) bool {
		return properName(link) == model.TunnelLink && hasAgent(link)
	}) {
		return errors.New("twill is running with another data directory: stop it, and give its --data-dir")
	}
	var errs []error
	for _, link := range all {
		if name := link.Attrs().Name; properName(link) != "" || link.Type() == "veth" && podlink.IsName(name) {
			if err := netlink.LinkDel(link); !errors.Is(err, unix.ENODEV) {
				errs = append(errs, r.note("link", name, err))
			}
		}
	}
	return errors.Join(errs...)
}

func removeRouting(kernel *socket, r *Removal) error {
	routes, routesErr := listRoutes(kernel)
	rules, _, rulesErr := listRules(kernel)
	errs := []error{routesErr, rulesErr}
	for _, route := range routes {
		errs = append(errs, r.note("route", fmt.Sprintf("%s in table %d", route.key.prefix, route.key.table), route.remove(kernel)))
	}
	for _, rule := range rules {
		errs = append(errs, r.note("rule", fmt.Sprintf("%d for %s", rule.priority, rule.family.name), rule.remove(kernel)))
	}
	return errors.Join(errs...)
}

func removeAdmissions(r *Removal) error {
	var reader nftReader
	defer reader.close()
	chains, err := forwardChains(&reader)
	errs := []error{err}
	for _, c := range chains {
		if changed, err := c.admit(&reader, false); changed {
			errs = append(errs, r.note("forward rules", "in "+c.String(), err))
		} else {
			errs = append(errs, err)
		}
	}
	for _, f := range families {
		c, err := readLegacyChain(f)
		if err == nil && !c.matches(false) {
			err = r.note("forward rules", "in "+c.String(), c.admit(false))
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// removeSteering finds a table only on a kernel that cannot tie one to a process.
func removeSteering(r *Removal) error { return removeTable(r, steeringTable) }

func removeTable(r *Removal, table *nftables.Table) error {
	conn := new(nftables.Conn)
	conn.DelTable(table)
	if err := conn.Flush(); !errors.Is(err, unix.ENOENT) {
		return r.note("firewall table", tableFamilies[table.Family]+" "+table.Name, err)
	}
	return nil
}

// restoreSysctls undoes what the record notes, but leaves forwarding on where it has found another user.
func restoreSysctls(record *footprint.Record, r *Removal) error {
	var errs []error
	restore := func(name, value string) {
		if have := sysctl(name); have != value && have != "" {
			errs = append(errs, r.note("sysctl", name+" = "+value, writeSysctl(name, value)))
		}
	}
	for _, f := range families {
		main, noted := record.Sysctl(f.forwarding)
		turnOff := noted && main.Was != main.Set
		if turnOff && sysctl(main.Name) == main.Set {
			user, err := newForwarder(record, f)
			if errs = append(errs, err); err != nil {
				continue
			}
			if user != "" {
				r.Warnings = append(r.Warnings, fmt.Sprintf("forwarding stays on, since the link %s appeared after twill turned it on and may need it: if not, run 'sysctl -w %s=%s'", user, main.Name, main.Was))
				continue
			}
			restore(main.Name, main.Was)
		}
		if s, noted := record.Sysctl(defaultRA); noted && f == ipv6 {
			for _, link := range confLinks(f) {
				// Links that came later have inherited twill's value.
				_, older := record.Sysctl(f.conf + link + "/forwarding")
				if name := f.conf + link + "/accept_ra"; turnOff && !older && sysctl(name) == s.Set {
					restore(name, s.Was)
				}
			}
		}
		for _, s := range record.Sysctls {
			// What someone has changed since is theirs.
			if strings.HasPrefix(s.Name, f.conf) && s.Name != main.Name && (s.With != "" || sysctl(s.Name) == s.Set) {
				restore(s.Name, s.Was)
			}
		}
	}
	return errors.Join(errs...)
}

// newForwarder returns a link of containers, virtual machines or a VPN that is newer than
// forwarding. Their software found it on, and would not notice that it went off.
func newForwarder(record *footprint.Record, f family) (string, error) {
	all, err := podlink.WholeDump(netlink.LinkList)
	for _, link := range all {
		name := link.Attrs().Name
		_, older := record.Sysctl(f.conf + name + "/forwarding")
		if !older && slices.Contains([]string{"bridge", "veth", "tuntap", "wireguard"}, link.Type()) {
			return name, nil
		}
	}
	return "", err
}
