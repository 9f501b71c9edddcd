package diagnose

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/twillnet/twill/internal/model"
)

var prefix = netip.MustParsePrefix

// world is a healthy cluster whose first node is the server.
type world struct {
	cluster Cluster
	exams   []Exam
}

func nameOf(i int) model.NodeName { return model.NodeName(fmt.Sprint("n", i)) }

func newWorld(size int) *world {
	w := &world{cluster: Cluster{Server: nameOf(0)}}
	for i := range size {
		w.cluster.Members = append(w.cluster.Members, Member{Node: Node{Name: nameOf(i)}, Asked: true, Connected: true})
		e := Exam{
			Node: nameOf(i), Agent: AgentRunning, Port: 7351, PodRanges: []netip.Prefix{prefix("10.42.0.0/16")}, ServiceRanges: []netip.Prefix{prefix("10.43.0.0/16")},
			Servers: []ServerTrial{{Name: nameOf(0), Address: "https://server:7350", Port: 7350, Reach: ReachOpen, Ahead: new(time.Second)}},
			Pod:     &PodTrial{OwnNode: []Trial{{To: "own"}}, Service: &Trial{To: "service"}, DNS: &Trial{To: "dns"}},
		}
		e.Host.Addresses = []model.Network{{Link: "eth0", Prefix: prefix("192.168.1.10/24")}}
		e.Host.Networks = []model.Network{{Link: "eth0", Prefix: prefix("192.168.1.0/24")}, {Link: "dummy0", Prefix: prefix("10.43.0.10/32")}}
		if i > 0 {
			e.Servers[0].UDP = &UDPTrial{Port: 7350, FromAnyPort: true, FromNodePort: true}
		}
		for step := 1; step < min(size, 9); step++ {
			ok := []Trial{{To: "mesh"}}
			path := PathTrial{Path: Path{Peer: nameOf((i + step) % size), Kind: model.PathDirect}}
			e.Peers = append(e.Peers, PeerTrial{PathTrial: path, FromHost: ok, FromPod: ok, Large: ok})
		}
		w.exams = append(w.exams, e)
	}
	return w
}

// pairs calls change for both directions of each of a node's.
func (w *world) pairs(node int, change func(*PeerTrial)) {
	for i := range w.exams {
		for j := range w.exams[i].Peers {
			if p := &w.exams[i].Peers[j]; i == node || p.Peer == nameOf(node) {
				change(p)
			}
		}
	}
}

func relay(p *PeerTrial) { p.Kind = model.PathRelay }

var silent = []Trial{{To: "mesh", Failure: "no answer"}}

// injuries each strike one node, with all that would follow.
var injuries = map[Code]func(w *world, node int){
	UDPBlocked: func(w *world, node int) {
		w.exams[node].Servers[0].UDP = &UDPTrial{Port: 7350}
		w.pairs(node, relay)
	},
	HardNAT: func(w *world, node int) {
		w.exams[node].NAT = model.NATHard
		w.pairs(node, relay)
	},
	ForwardDropped: func(w *world, node int) {
		e := &w.exams[node]
		e.Pod.Service.Failure = "no answer"
		for i := range e.Peers {
			e.Peers[i].FromPod = silent
		}
		for i := range w.exams { // its pods are the cluster's DNS
			w.exams[i].Pod.DNS.Failure = "no answer"
		}
	},
	ClockWrong: func(w *world, node int) {
		w.exams[node].Servers[0].Ahead = new(-time.Hour * time.Duration(node))
		w.exams[node].Problems = append(w.exams[node].Problems, Problem{NoSession, "the certificate is not valid yet"})
	},
	ConntrackFull: func(w *world, node int) {
		w.exams[node].Host.Flows, w.exams[node].Host.MaxFlows = 65000, 65536
		w.pairs(node, func(p *PeerTrial) { p.FromHost, p.FromPod = silent, silent })
	},
	RangeOverlapsLAN: func(w *world, node int) {
		w.exams[node].Host.Networks = []model.Network{{Link: "eth1", Prefix: prefix("10.43.7.0/24")}}
		w.exams[node].Pod.Service.Failure = "no answer"
	},
	DuplicateAddress: func(w *world, node int) {
		for _, i := range []int{0, node} {
			w.cluster.Members[i].InternalIPs = []netip.Addr{netip.MustParseAddr("192.168.1.10")}
		}
	},
	KubeProxyMasquerades: func(w *world, node int) {
		w.exams[node].Host.KubeProxy = &KubeProxy{ClusterCIDRs: []netip.Prefix{prefix("fd00::/56"), prefix("10.42.0.0/17")}}
	},
}

func injuryCodes() []Code {
	return slices.DeleteFunc(Codes(), func(c Code) bool { return injuries[c] == nil })
}

func TestOneCauseIsOneFindingWhateverTheOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.IntRange(3, 40).Draw(t, "size")
		w := newWorld(size)
		if r := Judge(w.cluster, w.exams); len(r.Findings)+len(r.Unknown) != 0 || len(r.Nodes) != size {
			t.Fatalf("a healthy cluster gives %+v and %+v", r.Findings, r.Unknown)
		}
		code, node := rapid.SampledFrom(injuryCodes()).Draw(t, "code"), rapid.IntRange(1, size-1).Draw(t, "node")
		injuries[code](w, node)
		report := Judge(w.cluster, w.exams)
		if len(report.Findings) != 1 || report.Findings[0].Code != code || !slices.Contains(report.Findings[0].Nodes, nameOf(node)) {
			t.Fatalf("%s on %s gives %+v", code, nameOf(node), report.Findings)
		}
		if shuffled := Judge(w.cluster, rapid.Permutation(w.exams).Draw(t, "order")); !reflect.DeepEqual(shuffled, report) {
			t.Fatalf("another order gives %+v, not %+v", shuffled, report)
		}
	})
}

func TestCausesOnDifferentNodesStayApart(t *testing.T) {
	w := newWorld(20)
	injuries[HardNAT](w, 3)
	injuries[ClockWrong](w, 7)
	injuries[UDPBlocked](w, 15)
	var got []string
	for _, f := range Judge(w.cluster, w.exams).Findings {
		got = append(got, fmt.Sprint(f.Code, f.Nodes, len(f.Symptoms)))
	}
	if want := []string{"clock-wrong[n7] 1", "udp-blocked[n15] 1", "hard-nat[n3] 1"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestWhatIsMeantIsNoFault(t *testing.T) {
	for name, change := range map[string]func(*Exam){
		"masquerade-all": func(e *Exam) {
			e.Host.KubeProxy, e.Pod.SeenAs = &KubeProxy{MasqueradeAll: true}, netip.MustParseAddr("10.42.1.1")
		},
		"a forwarded port":  func(e *Exam) { e.NAT, e.Candidates = model.NATHard, []model.Candidate{{Origin: model.OriginMapped}} },
		"ICMP":              func(e *Exam) { e.Peers[0].Narrow = &Narrowing{Links: 1500, Carries: 1484, Announced: true} },
		"a carrier's relay": func(e *Exam) { e.Peers[0].Kind, e.Peers[0].Carried = model.PathRelay, true },
	} {
		w := newWorld(3)
		if change(&w.exams[1]); len(Judge(w.cluster, w.exams).Findings) != 0 {
			t.Errorf("%s gives %+v", name, Judge(w.cluster, w.exams).Findings)
		}
	}
}

func TestABusyNodesSilencesAreUnknown(t *testing.T) {
	w := newWorld(3)
	e := &w.exams[1]
	e.Busy, e.Peers[0].Kind, e.Host.CNIInFront = true, model.PathDown, "00.conf"
	if r := Judge(w.cluster, w.exams); len(r.Findings) != 1 || r.Findings[0].Code != CNIInFront || len(r.Unknown) != 1 || r.Unknown[0].Check != "peer-down" {
		t.Errorf("got %+v and %+v", r.Findings, r.Unknown)
	}
}

func TestIgnoringAFaultHidesNoOther(t *testing.T) {
	w := newWorld(4)
	injuries[UDPBlocked](w, 1)
	w.exams[1].Host.Networks = []model.Network{{Link: "docker0", Prefix: prefix("10.42.9.0/24")}}
	injuries[ClockWrong](w, 2)
	var got []Code
	for _, f := range Judge(w.cluster, w.exams).Without([]Code{ClockWrong}).Findings {
		got = append(got, f.Code)
	}
	if want := []Code{NoSession, RangeOverlapsLAN, UDPBlocked}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestAMembersExamIsConfined(t *testing.T) {
	w, isMember := newWorld(3), func(name model.NodeName) bool { return name == "n0" }
	e := &w.exams[1]
	e.Node, e.PodRanges = "n2", slices.Repeat([]netip.Prefix{prefix("::/0")}, 5000)
	e.Host.Networks = slices.Repeat([]model.Network{{Prefix: prefix("::/0")}}, 5000)
	if !e.Confine("n1", isMember) || e.Node != "n1" || len(e.Peers) != 1 || new(Exam).Confine("n1", isMember) {
		t.Errorf("it is of %s, with the peers %+v", e.Node, e.Peers)
	}
	v := new(verdict)
	if v.judgeHost(*e); len(v.faults) != maxListed {
		t.Errorf("it makes %d faults", len(v.faults))
	}
	if cure := acceptCure("INPUT", []Filter{{Family: "inet", Table: "t'; reboot; '", Base: "c"}}, fromPods); strings.Contains(cure, "reboot") {
		t.Errorf("a table's name has become a command: %s", cure)
	}
}

func TestASilentNodeIsUnknown(t *testing.T) {
	w := newWorld(3)
	w.cluster.Members[2].Silence = "it has not answered in time"
	w.exams[1].Problems = []Problem{{"from-the-future", "something new"}}
	r := Judge(w.cluster, w.exams[:2])
	want := []Unknown{
		{"everything", []model.NodeName{"n2"}, "it has not answered in time"},
		{"a fault that this version does not know", []model.NodeName{"n1"}, "something new"},
	}
	if !reflect.DeepEqual(r.Unknown, want) || len(r.Findings) != 0 || r.Nodes[2].Tested || !r.Nodes[1].Tested {
		t.Errorf("got %+v", r)
	}
}

func TestAFindingStaysShortInALargeCluster(t *testing.T) {
	const size = 5000
	w := newWorld(size)
	for i := 1; i < size; i++ {
		w.exams[i].Servers[0].UDP = &UDPTrial{Port: 7350}
		for j := range w.exams[i].Peers {
			relay(&w.exams[i].Peers[j])
		}
	}
	findings := Judge(w.cluster, w.exams).Findings
	if len(findings) != 1 || findings[0].Code != ServerUDPClosed || len(findings[0].Symptoms) != 2 {
		t.Fatalf("got %d findings, the first %s with %d symptoms", len(findings), findings[0].Code, len(findings[0].Symptoms))
	}
	if s := findings[0].Symptoms[0]; len(s.Nodes) != size-1 || len(s.Evidence) != MaxEvidence+1 || !strings.Contains(s.Summary, "and 4995 more") {
		t.Errorf("the symptom %q has %d nodes and %d lines of evidence", s.Summary, len(s.Nodes), len(s.Evidence))
	}
}

func TestEveryCodeIsInTheManualAndExplainsOnlyLaterOnes(t *testing.T) {
	manual, err := os.ReadFile("../../docs/troubleshooting.md")
	if err != nil {
		t.Fatal(err)
	}
	for i, k := range kinds {
		if !strings.Contains(string(manual), "| `"+string(k.code)+"` |") {
			t.Errorf("the manual lacks %s", k.code)
		}
		for _, symptom := range slices.Concat(k.explains, k.explainsAnywhere) {
			if rank(symptom) <= i {
				t.Errorf("%s comes after its symptom %s", k.code, symptom)
			}
		}
	}
}

// An exam is another machine's word.
func FuzzJudge(f *testing.F) {
	for _, code := range injuryCodes() {
		w := newWorld(3)
		injuries[code](w, 1)
		text, _ := json.Marshal(w.exams)
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var exams []Exam
		if json.Unmarshal(text, &exams) != nil {
			return
		}
		for _, finding := range Judge(Cluster{}, exams).Findings {
			if finding.Cure == "" || len(finding.Evidence) == 0 {
				t.Errorf("%+v lacks evidence or a cure", finding)
			}
		}
	})
}
