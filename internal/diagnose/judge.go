package diagnose

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/twillnet/twill/internal/model"
)

// These keep a finding readable in a large cluster. Its Nodes stay whole.
const (
	MaxEvidence = 8
	maxNamed    = 4
)

// fault is one observation of something wrong.
type fault struct {
	code Code
	// at is where it lies, if that is one node. seenBy is another that it concerns.
	at, seenBy model.NodeName
	evidence   []string
	// cure is empty for that of its kind.
	cure string
	// harmless says that it explains no other.
	harmless bool
}

type gap struct {
	Gap
	node model.NodeName
}

// verdict collects what the rules find.
type verdict struct {
	faults []fault
	gaps   []gap
	// examined are the nodes that speak for themselves.
	examined map[model.NodeName]bool
	// muzzled are those of them whose firewall lets nothing into the cluster.
	muzzled map[model.NodeName]bool
	// connected and heard are the servers that some other node reaches by TCP, and by UDP.
	connected, heard map[model.NodeName]bool
}

func (v *verdict) miss(node model.NodeName, check, why string) {
	v.gaps = append(v.gaps, gap{Gap{check, why}, node})
}

func (v *verdict) add(f fault) { v.faults = append(v.faults, f) }

func lines(format string, args ...any) []string { return []string{fmt.Sprintf(format, args...)} }

// Judge names the faults that the exams show, and says which follow from which.
func Judge(cluster Cluster, exams []Exam) Report {
	exams = slices.SortedFunc(slices.Values(exams), func(a, b Exam) int { return cmp.Compare(a.Node, b.Node) })
	cluster.Members = slices.SortedFunc(slices.Values(cluster.Members), func(a, b Member) int { return cmp.Compare(a.Name, b.Name) })
	type set = map[model.NodeName]bool
	v := &verdict{examined: set{}, muzzled: set{}, connected: set{}, heard: set{}}
	for _, e := range exams {
		v.examined[e.Node] = true
		_, v.muzzled[e.Node] = e.refusedHere()
		for _, s := range e.Servers {
			v.connected[s.name()] = v.connected[s.name()] || s.Reach == ReachOpen && s.Name != e.Node
			v.heard[s.name()] = v.heard[s.name()] || s.UDP != nil && (s.UDP.FromNodePort || s.UDP.FromAnyPort)
		}
	}
	v.judgeCluster(cluster)
	for _, e := range exams {
		before := len(v.faults)
		v.judgeAgent(e)
		v.judgeHost(e)
		v.judgeServers(e)
		v.judgePaths(e)
		v.judgeOutput(e)
		v.judgePod(e)
		if e.Busy {
			v.doubtSilences(e.Node, before)
		}
	}
	v.judgeClocks(exams)
	v.judgeServersUDP(exams)
	return Report{Findings: fold(v.faults), Unknown: joinGaps(v.gaps), Nodes: describeNodes(cluster, exams)}
}

// doubtSilences makes unknowns of what a node has just found by them.
func (v *verdict) doubtSilences(node model.NodeName, from int) {
	doubted := map[Code]bool{}
	v.faults = append(v.faults[:from], slices.DeleteFunc(v.faults[from:], func(f fault) bool {
		if slices.Contains(bySilence, f.code) && !doubted[f.code] {
			doubted[f.code] = true
			v.miss(node, string(f.code), "it looks so, but the agent was short of CPU, and what was silent may only have been slow")
		}
		return doubted[f.code]
	})...)
}

func rank(code Code) int { return slices.IndexFunc(kinds, func(k kind) bool { return k.code == code }) }

// place is where faults of a code have been seen. With no node it is anywhere.
type place struct {
	code Code
	node model.NodeName
}

// heading is what the faults of one finding have in common.
type heading struct {
	code Code
	cure string
}

func (f fault) heading() heading { return heading{f.code, cmp.Or(f.cure, kinds[rank(f.code)].cure)} }

// fold puts each fault under the most fundamental one that explains it.
func fold(faults []fault) []Finding {
	slices.SortStableFunc(faults, func(a, b fault) int { return cmp.Compare(rank(a.code), rank(b.code)) })
	var order []heading
	roots, symptoms := map[heading][]fault{}, map[heading][]fault{}
	rootAt := map[place]heading{}
	for _, f := range faults {
		root, isSymptom := causeOf(f, rootAt)
		if isSymptom {
			symptoms[root] = append(symptoms[root], f)
		} else {
			if root = f.heading(); roots[root] == nil {
				order = append(order, root)
			}
			roots[root] = append(roots[root], f)
		}
		for _, node := range []model.NodeName{f.at, ""} {
			if _, known := rootAt[place{f.code, node}]; !known && !f.harmless {
				rootAt[place{f.code, node}] = root
			}
		}
	}
	findings := []Finding{}
	for _, root := range order {
		finding := merge(roots[root])
		for rest := symptoms[root]; len(rest) > 0; {
			same := len(rest)
			if i := slices.IndexFunc(rest, func(f fault) bool { return f.code != rest[0].code }); i >= 0 {
				same = i
			}
			finding.Symptoms, rest = append(finding.Symptoms, merge(rest[:same])), rest[same:]
		}
		findings = append(findings, finding)
	}
	return findings
}

func causeOf(f fault, rootAt map[place]heading) (heading, bool) {
	for _, k := range kinds[:rank(f.code)] {
		var where []model.NodeName
		if slices.Contains(k.explains, f.code) {
			where = slices.DeleteFunc([]model.NodeName{f.at, f.seenBy}, func(n model.NodeName) bool { return n == "" })
		}
		if slices.Contains(k.explainsAnywhere, f.code) {
			where = append(where, "")
		}
		for _, node := range where {
			if root, found := rootAt[place{k.code, node}]; found {
				return root, true
			}
		}
	}
	return heading{}, false
}

// merge makes one finding of faults of one code.
func merge(faults []fault) Finding {
	finding := Finding{Code: faults[0].code, Cure: faults[0].heading().cure, Nodes: []model.NodeName{}}
	said := map[string]bool{}
	for _, f := range faults {
		if f.at != "" {
			finding.Nodes = append(finding.Nodes, f.at)
		}
		for _, line := range f.evidence {
			if !said[line] && len(said) < MaxEvidence {
				finding.Evidence = append(finding.Evidence, line)
			}
			said[line] = true
		}
	}
	if more := len(said) - MaxEvidence; more > 0 {
		finding.Evidence = append(finding.Evidence, fmt.Sprintf("and %d more", more))
	}
	finding.Nodes = slices.Compact(slices.Sorted(slices.Values(finding.Nodes)))
	finding.Summary = fmt.Sprintf(kinds[rank(finding.Code)].summary, cmp.Or(NameSome(finding.Nodes), "new nodes"))
	return finding
}

// NameSome lists a few nodes, and counts the rest.
func NameSome(nodes []model.NodeName) string {
	var names []string
	for _, name := range nodes[:min(len(nodes), maxNamed)] {
		names = append(names, string(name))
	}
	if more := len(nodes) - len(names); more > 0 {
		names = append(names, fmt.Sprintf("%d more", more))
	}
	if last := len(names) - 1; last > 0 {
		return strings.Join(names[:last], ", ") + " and " + names[last]
	}
	return strings.Join(names, "")
}

func joinGaps(gaps []gap) []Unknown {
	unknown, index := []Unknown{}, map[Gap]int{}
	for _, g := range gaps {
		i, known := index[g.Gap]
		if !known {
			i, index[g.Gap] = len(unknown), len(unknown)
			unknown = append(unknown, Unknown{Check: g.Check, Why: g.Why})
		}
		unknown[i].Nodes = append(unknown[i].Nodes, g.node)
	}
	return unknown
}

func describeNodes(cluster Cluster, exams []Exam) []Node {
	nodes := map[model.NodeName]Node{}
	for _, m := range cluster.Members {
		if m.Asked {
			nodes[m.Name] = m.Node
		}
	}
	for _, e := range exams {
		n := nodes[e.Node]
		n.Name, n.Tested, n.Windows, n.NAT = e.Node, true, e.Windows, e.NAT
		n.Endpoint = cmp.Or(n.Endpoint, model.Presence{Candidates: e.Candidates}.Endpoint())
		for _, a := range e.Host.Addresses {
			n.Local = append(n.Local, a.Prefix)
		}
		for _, p := range e.Peers {
			if p.Kind != model.PathIdle {
				n.Paths = append(n.Paths, p.Path)
			}
		}
		nodes[e.Node] = n
	}
	sorted := make([]Node, 0, len(nodes))
	for _, name := range slices.Sorted(maps.Keys(nodes)) {
		sorted = append(sorted, nodes[name])
	}
	return sorted
}

// Without leaves out the findings of some codes. Their symptoms then stand by themselves, but for the relaying, which is what one lives with.
func (r Report) Without(codes []Code) Report {
	all := r.Findings
	r.Findings = []Finding{}
	for _, f := range all {
		if !slices.Contains(codes, f.Code) {
			r.Findings = append(r.Findings, f)
			continue
		}
		r.Findings = append(r.Findings, slices.DeleteFunc(slices.Clone(f.Symptoms), func(s Finding) bool { return s.Code == NoDirectPath || slices.Contains(codes, s.Code) })...)
	}
	return r
}
