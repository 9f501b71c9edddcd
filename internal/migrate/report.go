package migrate

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/twillnet/twill/internal/model"
)

// Report is the judgement of a plan or of one step.
type Report struct {
	Nodes []NodeReport `json:"nodes"`
	// Effects say what will happen.
	Effects []string `json:"effects"`
	// Refusals say why it must not. While there is one, Moves and Next are empty.
	Refusals []Refusal `json:"refusals"`
	Warnings []string  `json:"warnings"`
	Moves    []Move    `json:"moves"`
	// Next are the commands that remain, in order. A line that starts with # is for the reader.
	Next []string `json:"next"`
}

// NodeReport is where a node stands.
type NodeReport struct {
	Name     model.NodeName `json:"name"`
	PodCIDRs []netip.Prefix `json:"podCIDRs"`
	Backend  string         `json:"backend,omitempty"`
	// Migration is what its agent reports, and so zero until there is one.
	Migration model.Migration `json:"migration,omitzero"`
	// Flags are those that its agent takes from flannel's annotations.
	Flags model.Settings `json:"flags,omitempty"`
}

// Refusal is one reason why a step is not safe.
type Refusal struct {
	Code Code   `json:"code"`
	Why  string `json:"why"`
	Cure string `json:"cure"`
}

// Code names a kind of Refusal. docs/flannel.md has an entry for each.
type Code string

// The codes.
const (
	NoFlannel        Code = "no-flannel"
	OtherNetwork     Code = "other-network"
	UnknownBackend   Code = "unknown-backend"
	WindowsNodes     Code = "windows-nodes"
	BadNetConf       Code = "bad-net-conf"
	BadRanges        Code = "bad-ranges"
	NotInstalled     Code = "not-installed"
	AgentNotReady    Code = "agent-not-ready"
	WrongStage       Code = "wrong-stage"
	FlannelStillRuns Code = "flannel-still-runs"
)

// Move is a change to a Node.
type Move struct {
	Node model.NodeName `json:"node"`
	To   model.Stage    `json:"to"`
	// Settings become twill's own annotations, when flannel's go.
	Settings model.Settings `json:"settings,omitempty"`
}

func newReport(f Facts) *Report {
	return &Report{Nodes: Describe(f.Nodes), Effects: []string{}, Refusals: []Refusal{}, Warnings: []string{}, Moves: []Move{}, Next: []string{}}
}

// Describe says where each node stands.
func Describe(nodes []Node) []NodeReport {
	reports := make([]NodeReport, len(nodes))
	for i, n := range nodes {
		reports[i] = NodeReport{Name: n.Name, PodCIDRs: append([]netip.Prefix{}, n.PodCIDRs...), Backend: n.Flannel.Backend, Flags: n.Flannel.Flags(n.Settings)}
		if n.Agent != nil {
			reports[i].Migration = n.Agent.Migration
		}
	}
	return reports
}

func (r *Report) will(format string, args ...any) {
	r.Effects = append(r.Effects, fmt.Sprintf(format, args...))
}

func (r *Report) warn(format string, args ...any) {
	r.Warnings = append(r.Warnings, fmt.Sprintf(format, args...))
}

func (r *Report) refuse(code Code, cure, format string, args ...any) {
	r.Refusals = append(r.Refusals, Refusal{Code: code, Why: fmt.Sprintf(format, args...), Cure: cure})
}

// sealed takes back what a refusal forbids.
func (r *Report) sealed() Report {
	if len(r.Refusals) > 0 {
		r.Effects, r.Moves, r.Next = []string{}, []Move{}, []string{}
	}
	return *r
}

// some names the first few, and counts the rest.
func some[T any](items []T) string {
	const most = 5
	var texts []string
	for _, item := range items[:min(len(items), most)] {
		texts = append(texts, fmt.Sprint(item))
	}
	if len(items) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(texts, ", "), len(items)-most)
	}
	return strings.Join(texts, ", ")
}
