// Package survey finds the faults that twill exists to end in a cluster that still runs flannel or
// Calico. It sees settings and no packets, so what could as well be meant is unknown, not a finding.
package survey

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/model"
)

// The codes. docs/preflight.md has an entry for each.
const (
	ServerPrivate     diagnose.Code = "kubeconfig-address-private"
	ServerUnreachable diagnose.Code = "kubeconfig-unreachable"
	ServerNotNamed    diagnose.Code = "kubeconfig-address-not-in-certificate"
	ServerUntrusted   diagnose.Code = "kubeconfig-certificate-untrusted"
	OverwriteIgnored  diagnose.Code = "tunnel-overwrite-not-applied"
	TunnelOnVPN       diagnose.Code = "tunnel-address-on-vpn"
	PartlyOnVPN       diagnose.Code = "cluster-partly-on-vpn"
	TunnelNotInternal diagnose.Code = "tunnel-address-not-internal-ip"
	TunnelShared      diagnose.Code = "tunnel-address-shared"
	WindowsCutOff     diagnose.Code = "windows-pods-cut-off"
	PrivateEndpoint   diagnose.Code = "private-endpoint-advertised"
	BackendsDiffer    diagnose.Code = "flannel-backends-differ"
	HostGWRouted      diagnose.Code = "host-gw-across-networks"
	PoolsOverlap      diagnose.Code = "pod-pools-overlap"
	PodRangesOverlap  diagnose.Code = "pod-ranges-overlap"
	PodsOverServices  diagnose.Code = "pod-range-overlaps-services"
	PodsOverNodes     diagnose.Code = "pod-range-covers-nodes"
	ServicesOverNodes diagnose.Code = "service-range-covers-nodes"
)

// Codes lists them.
func Codes() []diagnose.Code {
	return []diagnose.Code{
		ServerPrivate, ServerUnreachable, ServerNotNamed, ServerUntrusted, OverwriteIgnored, TunnelOnVPN, PartlyOnVPN, TunnelNotInternal, TunnelShared,
		WindowsCutOff, PrivateEndpoint, BackendsDiffer, HostGWRouted, PoolsOverlap, PodRangesOverlap, PodsOverServices, PodsOverNodes, ServicesOverNodes,
	}
}

// survey is one examination under way.
type survey struct {
	// nodes are in order of name, so that the report does not depend on the order of the facts.
	nodes  []*node
	report diagnose.Report
}

// Examine returns one finding at most for each code.
func Examine(facts Facts) diagnose.Report {
	s := survey{
		nodes:  interpret(facts.Nodes),
		report: diagnose.Report{Findings: []diagnose.Finding{}, Unknown: []diagnose.Unknown{}, Nodes: []diagnose.Node{}},
	}
	for _, source := range slices.Sorted(maps.Keys(facts.Unread)) {
		s.unknown(string(source), nil, facts.Unread[source])
	}
	sites := sitesOf(s.nodes)
	s.checkServer(facts.Server, sites)
	if len(s.nodes) > 0 {
		s.checkTunnels()
		s.checkEndpoints(sites)
		s.checkBackends()
		s.unknown("paths between nodes", nil, "only settings were read, and no packet was sent between nodes")
	}
	s.checkRanges(facts)
	for _, n := range s.nodes {
		s.report.Nodes = append(s.report.Nodes, n.describe())
	}
	return s.report
}

func (s *survey) unknown(check string, nodes []model.NodeName, why string) {
	s.report.Unknown = append(s.report.Unknown, diagnose.Unknown{Check: check, Nodes: distinct(nodes), Why: model.OneLine(why)})
}

// find reports a fault, if there is evidence of it.
func (s *survey) find(code diagnose.Code, e evidence, summary, cure string, symptoms ...diagnose.Finding) {
	s.report.Findings = append(s.report.Findings, e.finding(code, summary, cure, symptoms...)...)
}

// evidence gathers what shows one kind of fault.
type evidence struct {
	nodes []model.NodeName
	lines []string
	more  int
}

// add takes a line about a node, or about none if the name is empty.
func (e *evidence) add(about model.NodeName, format string, args ...any) {
	e.concerns(about)
	if len(e.lines) == diagnose.MaxEvidence {
		e.more++
		return
	}
	e.lines = append(e.lines, model.OneLine(fmt.Sprintf(format, args...)))
}

func (e *evidence) concerns(name model.NodeName) {
	if name != "" {
		e.nodes = append(e.nodes, name)
	}
}

// finding returns none without evidence.
func (e evidence) finding(code diagnose.Code, summary, cure string, symptoms ...diagnose.Finding) []diagnose.Finding {
	if len(e.lines) == 0 {
		return nil
	}
	if e.more > 0 {
		e.lines = append(e.lines, fmt.Sprintf("and %d more", e.more))
	}
	return []diagnose.Finding{{Code: code, Nodes: distinct(e.nodes), Summary: model.OneLine(summary), Evidence: e.lines, Cure: model.OneLine(cure), Symptoms: symptoms}}
}

// distinct returns a sorted copy, which is never nil.
func distinct[T cmp.Ordered](items []T) []T {
	items = append([]T{}, items...)
	slices.Sort(items)
	return slices.Compact(items)
}

// listed names the first few items, and counts the rest.
func listed[T ~string](items []T, most int) string {
	var texts []string
	for _, item := range items[:min(len(items), most)] {
		texts = append(texts, string(item))
	}
	if len(items) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(texts, ", "), len(items)-most)
	}
	return strings.Join(texts, ", ")
}
