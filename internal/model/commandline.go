package model

import (
	"net/netip"
	"slices"
	"strings"
)

// CommandLine is how another program was started, as a container's spec or a Node's annotation has it.
type CommandLine []string

// Values returns all that a flag was given, with lists taken apart.
func (c CommandLine) Values(flag string) (values []string) {
	for i, word := range c {
		name, value, joined := strings.Cut(word, "=")
		if name != flag || !joined && i+1 == len(c) {
			continue
		}
		if !joined {
			value = c[i+1]
		}
		values = slices.AppendSeq(values, strings.SplitSeq(value, ","))
	}
	return values
}

// Last returns the value that counts, for a flag that takes one.
func (c CommandLine) Last(flag string) string {
	if values := c.Values(flag); len(values) > 0 {
		return values[len(values)-1]
	}
	return ""
}

// IsOn reads a boolean flag. k3s notes its value as a word of its own.
func (c CommandLine) IsOn(flag string) (on bool) {
	for i, word := range c {
		if name, _, _ := strings.Cut(word, "="); name == flag {
			on = !strings.EqualFold(c[i:min(i+2, len(c))].Last(flag), "false")
		}
	}
	return on
}

// ParsePrefixes reads another program's lists, such as "fd42::/56,10.42.0.0/16", and skips what is no range.
func ParsePrefixes(texts ...string) (prefixes []netip.Prefix) {
	for text := range strings.SplitSeq(strings.Join(texts, ","), ",") {
		if p, err := netip.ParsePrefix(strings.TrimSpace(text)); err == nil && !slices.Contains(prefixes, p.Masked()) {
			prefixes = append(prefixes, p.Masked())
		}
	}
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	return prefixes
}
