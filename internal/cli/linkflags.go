package cli

import (
	"errors"
	"fmt"
	"net/netip"
	"path"
	"regexp"
	"strconv"

	"github.com/spf13/pflag"

	"github.com/twillnet/twill/internal/agent"
	"github.com/twillnet/twill/internal/control"
	"github.com/twillnet/twill/internal/model"
)

// addLinkFlags adds the overrides, under the names that k3s and flannel use.
func addLinkFlags(flags *pflag.FlagSet, c *agent.Config) {
	o := &c.Overrides
	flags.Var(list(&o.NodeIPs, "ip", parseIP), "node-ip", "offer peers this address of the host, and only those others that --iface and the like choose; can be repeated")
	flags.Var(list(&c.Advertise, "host", control.ParseHost), "node-external-ip", "a public address or name of this node that none of its links has; can be repeated")
	flags.Var(list(&c.Advertise, "host", control.ParseHost), "public-ip", "the same as --node-external-ip")
	flags.Var(list(&o.Ifaces, "name", parseText), "iface", "use this network interface for traffic between nodes, by its name or address; can be repeated")
	flags.Var(listValue[*regexp.Regexp]{target: &o.Patterns, kind: "regex", parse: parsePattern, split: whole},
		"iface-regex", "use the interfaces whose name or address matches; can be repeated")
	flags.Var(list(&o.CanReach, "ip", parseIP), "iface-can-reach", "use the interface that has the route to this address; can be repeated")
	flags.Var(list(&o.ExcludeIfaces, "name", parseGlob), "exclude-iface", "take no direct path over these links; * and ? are wildcards")
	flags.Var(list(&o.ExcludeRanges, "cidr", parseRange), "exclude-cidr", "take no direct path from or to an address in these ranges")
	flags.Var(single(&c.MTU, "bytes", parseMTU), "mtu", "the largest MTU that pods get (default: as much as the links allow)")
}

func addTrustFlags(flags *pflag.FlagSet, t *model.Trust) {
	t.VXLANPort, t.VNI = model.DefaultVXLANPort, model.DefaultVNI
	flags.Var(list(&t.Ranges, "cidr", parseRange), "trust", "let nodes inside this range talk unencrypted, which trusts every host in it; can be repeated")
	flags.Var(single(&t.VXLANPort, "port", parsePort), "vxlan-port", "UDP port for VXLAN on trusted networks")
	flags.Var(single(&t.VNI, "number", parseVNI), "vxlan-vni", "VXLAN's network identifier")
}

// whole does not split, for values that may hold commas.
func whole(text string) []string {
	if text == "" {
		return nil
	}
	return []string{text}
}

func parseIP(text string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(text)
	if prefix, prefixErr := netip.ParsePrefix(text); prefixErr == nil { // as copied from "ip address"
		addr, err = prefix.Addr(), nil
	}
	if err != nil || !addr.IsGlobalUnicast() || addr.Zone() != "" {
		return addr, errors.New("not a host's IP address: write one such as 192.168.1.10")
	}
	return addr.Unmap(), nil
}

func parsePattern(text string) (*regexp.Regexp, error) {
	pattern, err := regexp.Compile(text)
	if err != nil {
		return nil, fmt.Errorf("%w: write a regular expression such as ^eth[0-9]+$", err)
	}
	return pattern, nil
}

func parseGlob(text string) (string, error) {
	if _, err := path.Match(text, ""); err != nil {
		return "", errors.New("not a link's name: write one such as tailscale0 or 'wg*'")
	}
	return text, nil
}

func parseMTU(text string) (int, error) {
	mtu, err := strconv.Atoi(text)
	if err != nil || mtu != 0 && (mtu < model.MinMTU || mtu > 1<<16) {
		return 0, fmt.Errorf("not an MTU for pods: give %d or more; narrower paths are found and served without it", model.MinMTU)
	}
	return mtu, nil
}

func parseVNI(text string) (uint32, error) {
	vni, err := strconv.ParseUint(text, 10, 24)
	if err != nil || vni == 0 {
		return 0, errors.New("not a VNI: give a number from 1 to 16777215")
	}
	return uint32(vni), nil
}
