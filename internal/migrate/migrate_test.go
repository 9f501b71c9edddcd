package migrate

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/model"
)

func prefixes(text string) []netip.Prefix { return []netip.Prefix{netip.MustParsePrefix(text)} }

// onFlannel has the nodes a, b and c.
func onFlannel() Facts {
	f := Facts{
		Daemons: []Daemon{{Namespace: "kube-flannel", Name: "kube-flannel-ds", Flannel: true, Masquerades: true}},
		NetConf: `{"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan"}}`, NetConfSource: "net-conf.json", ServiceRanges: prefixes("10.96.0.0/12"),
	}
	for i, name := range []model.NodeName{"a", "b", "c"} {
		f.Nodes = append(f.Nodes, Node{Name: name, ControlPlane: i == 0, PodCIDRs: prefixes(fmt.Sprintf("10.244.%d.0/24", i)), Flannel: flannel.Lease{Backend: "vxlan"}})
	}
	return f
}

func installed() Facts {
	f := onFlannel()
	f.Daemons = append(f.Daemons, Daemon{Twill: true, FromFlannel: true})
	for i := range f.Nodes {
		f.Nodes[i].Agent = &Agent{Connected: true, Ready: true, Migration: model.Migration{Stage: model.StageStandby}}
	}
	return f
}

// apply plays the API server and the agents.
func (f *Facts) apply(r Report) {
	for _, m := range r.Moves {
		n := &f.Nodes[m.Node[0]-'a']
		if n.Label, n.Agent.Migration.Stage = string(m.To), m.To; m.To == model.StageFinished {
			n.Flannel.Backend = ""
		}
	}
}

func asK3s(f *Facts) {
	f.Daemons, f.NetConf, f.NetConfSource, f.PodRanges = f.Daemons[1:], "", "", prefixes("10.244.0.0/16")
	f.Nodes[0].K3s = &K3s{Flannel: true, Policy: true}
}

func backend(name string) func(*Facts) {
	return func(f *Facts) {
		for i := range f.Nodes {
			f.Nodes[i].Flannel.Backend = name
		}
		f.NetConf = strings.Replace(f.NetConf, "vxlan", name, 1)
	}
}

func wantRefusal(t *testing.T, r Report, code Code, why string) {
	t.Helper()
	if len(r.Refusals) != 1 || r.Refusals[0].Code != code || !strings.Contains(r.Refusals[0].Why, why) || len(r.Moves)+len(r.Next) > 0 {
		t.Errorf("want only %s with %q, got %+v", code, why, r)
	}
	if manual, err := os.ReadFile("../../docs/flannel.md"); err != nil || !strings.Contains(string(manual), "| `"+string(code)+"` |") {
		t.Errorf("the manual has no entry for %s (%v)", code, err)
	}
}

func TestWhatIsNotSafeIsRefusedByThePlanAndTheSwitch(t *testing.T) {
	for _, c := range []struct {
		code  Code
		why   string
		spoil func(*Facts)
	}{
		{OtherNetwork, "runs Canal", func(f *Facts) { f.Daemons[0].Calico = true }},
		{OtherNetwork, "runs Calico", func(f *Facts) { f.Daemons[0] = Daemon{Calico: true} }},
		{UnknownBackend, `"extension"`, backend("extension")},
		{UnknownBackend, `"host-gw" on c`, func(f *Facts) { f.Nodes[2].Flannel.Backend = "host-gw" }},
		{WindowsNodes, "b run Windows", func(f *Facts) { f.Nodes[1].Windows = true }},
		{BadNetConf, "not JSON", func(f *Facts) { f.NetConf = "" }},
		{BadNetConf, "which no node runs", func(f *Facts) { f.NetConf = `{"Network": "10.244.0.0/16"}` }},
		{BadNetConf, "nothing else tells", func(f *Facts) { f.NetConfSource = "" }},
		{BadRanges, "of c are missing, or lie outside", func(f *Facts) { f.Nodes[2].PodCIDRs = prefixes("10.42.0.0/24") }},
		{BadRanges, "of c are missing", func(f *Facts) { f.Nodes[2].PodCIDRs = nil }},
		{BadRanges, "c has 10.244.0.0/23, which overlaps 10.244.0.0/24 of a", func(f *Facts) { f.Nodes[2].PodCIDRs = prefixes("10.244.0.0/23") }},
		{BadRanges, "overlaps the Services'", func(f *Facts) { f.ServiceRanges = prefixes("10.240.0.0/12") }},
	} {
		f := installed()
		c.spoil(&f)
		wantRefusal(t, Plan(f), c.code, c.why)
		r, _ := Switch(f, nil)
		wantRefusal(t, r, c.code, c.why)
	}
	f := onFlannel()
	backend("")(&f)
	wantRefusal(t, Plan(f), NoFlannel, "no Node")
	wantRefusal(t, Finish(f), NoFlannel, "no node has been switched")
}

func TestThePlanGivesTheCommandsThatRemain(t *testing.T) {
	const install, doctor, finish = "twill manifest --from-flannel --cluster-cidr 10.244.0.0/16 ", "twill doctor", "twill migrate finish"
	const first, stop = "twill migrate switch a", "kubectl delete daemonset -n kube-flannel kube-flannel-ds"
	k3s, wireguard, switched := onFlannel(), installed(), installed()
	asK3s(&k3s)
	backend("wireguard")(&wireguard)
	r, _ := Switch(switched, nil)
	switched.apply(r)
	for _, c := range []struct {
		facts Facts
		want  []string
	}{
		{onFlannel(), []string{install, doctor, first, stop, finish}},
		{k3s, []string{install, doctor, first, "# restart k3s with --flannel-backend=none on a,", finish}},
		{wireguard, []string{first, stop, finish}},
		{switched, []string{stop, finish}},
	} {
		if r := Plan(c.facts); !slices.EqualFunc(r.Next, c.want, strings.HasPrefix) || len(r.Warnings) > 0 {
			t.Errorf("want %q, got %+v", c.want, r)
		}
	}
}

func TestThePlanWarnsOfWhatWillChange(t *testing.T) {
	for want, change := range map[string]func(*Facts){
		"flannel ignores the cluster's 2": func(f *Facts) { f.Policies = 2 },
		"keep k3s's controller on":        func(f *Facts) { asK3s(f); f.Policies = 2 },
		"routes directly":                 backend("host-gw"),
		"no --ip-masq":                    func(f *Facts) { f.Daemons[0].Masquerades = false },
		"the kubelets of b":               func(f *Facts) { f.Nodes[1].Lost = true },
		"twill.dev/migration=swiched":     func(f *Facts) { f.Nodes[1].Label = "swiched" },
		"no address in x":                 func(f *Facts) { f.Nodes[1].Flannel.Garbled = []string{"x"} },
		"twill takes flannel's":           func(f *Facts) { f.PodRanges = prefixes("10.244.0.0/15") },
		"lose their network at a reboot":  func(f *Facts) { f.Daemons = nil },
		"--server-selector":               func(f *Facts) { f.Nodes[0].ControlPlane = false },
	} {
		f := onFlannel()
		change(&f)
		if r := Plan(f); len(r.Warnings) != 1 || !strings.Contains(r.Warnings[0], want) || len(r.Refusals) > 0 {
			t.Errorf("want a warning with %q, got %+v", want, r)
		}
	}
}

func TestANodeIsSwitchedOnlyWithAnAgentThatWorks(t *testing.T) {
	r, _ := Switch(onFlannel(), nil)
	wantRefusal(t, r, NotInstalled, "--from-flannel")
	for why, agent := range map[string]*Agent{
		"no session": nil, "has no session": {Ready: true}, "not ready yet": {Connected: true, Ready: true},
		"reports: no leases": {Connected: true, Ready: true, Problems: []string{"no leases"}},
	} {
		f := installed()
		f.Nodes[1].Agent = agent
		r, _ := Switch(f, nil)
		wantRefusal(t, r, AgentNotReady, why)
		if r, _ := Switch(f, []model.NodeName{"c", "a", "c"}); len(r.Moves) != 2 {
			t.Errorf("the other nodes get %+v", r)
		}
	}
	if _, err := Switch(installed(), []model.NodeName{"d"}); err == nil || !strings.Contains(err.Error(), "no Node d") {
		t.Errorf("got %v", err)
	}
}

func TestTheFinishWaitsForFlannelToStop(t *testing.T) {
	f := installed()
	wantRefusal(t, Finish(f), WrongStage, "still serves a, b, c")
	r, _ := Switch(f, nil)
	f.apply(r)
	wantRefusal(t, Finish(f), FlannelStillRuns, "still runs")
	asK3s(&f)
	wantRefusal(t, Finish(f), FlannelStillRuns, "still runs")
	f.Nodes[0].K3s.Flannel, f.FlannelPods = false, 1
	wantRefusal(t, Finish(f), FlannelStillRuns, "1 of flanneld's pods")
	f.FlannelPods, f.Nodes[2].Flannel.Overwrites = 0, []netip.Addr{netip.MustParseAddr("203.0.113.7")}
	if got, want := fmt.Sprint(Finish(f).Moves), "[{a finished map[]} {b finished map[]} {c finished map[node-external-ip:203.0.113.7]}]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if got := fmt.Sprint(Finish(f).Warnings); !strings.Contains(got, "k3s was restarted on b, c") {
		t.Errorf("got the warnings %s", got)
	}
}

func TestNoNodeIsGivenBackToAFlannelThatHasStopped(t *testing.T) {
	f := installed()
	r, _ := Switch(f, nil)
	f.apply(r)
	asK3s(&f)
	if r, _ := Undo(f, nil); len(r.Moves) != 3 {
		t.Errorf("while it runs, got %+v", r)
	}
	f.Nodes[0].K3s.Flannel = false
	r, _ = Undo(f, nil)
	wantRefusal(t, r, NoFlannel, "take the traffic")
}

func TestNoOrderOfStepsRemovesAFlannelThatIsNeeded(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		f := installed()
		some := rapid.SliceOfN(rapid.SampledFrom([]model.NodeName{"a", "b", "c"}), 0, 2)
		step := func(judge func(Facts, []model.NodeName) (Report, error)) func(*rapid.T) {
			return func(t *rapid.T) {
				r, _ := judge(f, some.Draw(t, "nodes"))
				f.apply(r)
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"switch": step(Switch), "undo": step(Undo),
			"finish":       func(*rapid.T) { f.apply(Finish(f)) },
			"stop flannel": func(*rapid.T) { f.Daemons = f.Daemons[len(f.Daemons)-1:] },
			"": func(t *rapid.T) {
				if finished := len(f.at(model.StageFinished)); finished > 0 && (finished < len(f.Nodes) || f.flannelRuns()) {
					t.Fatalf("got %+v", f)
				}
			},
		})
	})
}
