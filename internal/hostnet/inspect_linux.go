package hostnet

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"
	rawnetlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/model"
)

// This file reads what other software and the network have done, for a doctor.

// maxChainsRead bounds the walk through a firewall, which may have thousands.
const maxChainsRead = 128

// Filters lists other programs' chains that may drop packets, by the name that iptables has for their hook.
func Filters() (map[string][]diagnose.Filter, error) {
	hooks := map[string]uint32{"INPUT": unix.NF_INET_LOCAL_IN, "FORWARD": unix.NF_INET_FORWARD, "OUTPUT": unix.NF_INET_LOCAL_OUT}
	r := new(nftReader)
	defer r.close()
	all, err := r.get(unix.NFT_MSG_GETCHAIN, rawnetlink.Dump, nftables.TableFamilyUnspecified)
	if err != nil {
		return nil, err
	}
	filters := map[string][]diagnose.Filter{}
	for hook, number := range hooks {
		for _, o := range all {
			owner, base := o.text(unix.NFTA_CHAIN_TABLE), o.text(unix.NFTA_CHAIN_NAME)
			if tableFamilies[o.family] == "" || strings.HasPrefix(owner, table.Name) || !o.is(number, unix.NFTA_CHAIN_HOOK, unix.NFTA_HOOK_HOOKNUM) {
				continue
			}
			dropping, err := r.droppingChains(o.family, owner, base)
			if err != nil {
				return nil, err
			}
			// twill's own rules get past the policy of a forward chain.
			if number != unix.NF_INET_FORWARD && o.is(uint32(nftables.ChainPolicyDrop), unix.NFTA_CHAIN_POLICY) {
				dropping[base] = true
			}
			for _, chain := range slices.Sorted(maps.Keys(dropping)) {
				filters[hook] = append(filters[hook], diagnose.Filter{Family: tableFamilies[o.family], Table: owner, Base: base, Chain: chain})
			}
		}
		for _, f := range presentFamilies() { // their rules are not read, so any may
			if abi := legacyOf(f); abi.hasFilterTable() {
				filters[hook] = append(filters[hook], diagnose.Filter{Program: abi.program + "-legacy", Base: hook, Chain: hook})
			}
		}
	}
	return filters, nil
}

// droppingChains follows the jumps from a chain.
func (r *nftReader) droppingChains(family nftables.TableFamily, table, first string) (map[string]bool, error) {
	dropping, queue := map[string]bool{}, []string{first}
	for i := 0; i < min(len(queue), maxChainsRead); i++ {
		rules, err := r.get(unix.NFT_MSG_GETRULE, rawnetlink.Dump, family, table, queue[i])
		if err != nil {
			return nil, err
		}
		for _, rule := range rules {
			for _, expression := range attributes(attribute(rule.attrs, unix.NFTA_RULE_EXPRESSIONS)) {
				drops, next := verdictOf(expression)
				if drops {
					dropping[queue[i]] = true
				}
				if next != "" && !slices.Contains(queue, next) {
					queue = append(queue, next)
				}
			}
		}
	}
	return dropping, nil
}

func verdictOf(expression []byte) (drops bool, jump string) {
	data := attribute(expression, unix.NFTA_EXPR_DATA)
	switch text(attribute(expression, unix.NFTA_EXPR_NAME)) {
	case "reject":
		return true, ""
	case "target": // iptables-nft's
		return text(attribute(data, unix.NFTA_TARGET_NAME)) == "REJECT", ""
	case "immediate":
		verdict := nftObject{attrs: attribute(data, unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT)}
		return verdict.is(uint32(nftables.ChainPolicyDrop), unix.NFTA_VERDICT_CODE), verdict.text(unix.NFTA_VERDICT_CHAIN)
	}
	return false, ""
}

// AnnouncedMTU returns what a router's ICMP or a route has told the kernel of the way to remote, or zero.
func AnnouncedMTU(source, remote netip.Addr) int {
	routes, err := netlink.RouteGetWithOptions(remote.AsSlice(), &netlink.RouteGetOptions{Mark: model.BypassMark, SrcAddr: source.AsSlice()})
	if err != nil || len(routes) == 0 {
		return 0
	}
	return routes[0].MTU
}

// IsWireGuard reports whether a link is the kernel's WireGuard.
func IsWireGuard(index int) bool {
	link, err := netlink.LinkByIndex(index)
	return err == nil && link.Type() == wireGuardKind
}
