package wire

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/twillnet/twill/internal/frozen"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/policy"
	"github.com/twillnet/twill/internal/wire/pb"
)

//go:generate go test -run ^TestNoFieldOfTheProtocolIsGone$ . -update

func TestNoFieldOfTheProtocolIsGone(t *testing.T) {
	file := pb.File_twill_proto
	today := []string{fmt.Sprint("version ", Version)}
	for i := range file.Messages().Len() {
		fields := file.Messages().Get(i).Fields()
		for j := range fields.Len() {
			f := fields.Get(j)
			today = append(today, fmt.Sprintf("%s.%s = %d %s %s", f.Parent().Name(), f.Name(), f.Number(), f.Cardinality(), typeOf(f)))
		}
	}
	for i := range file.Enums().Len() {
		values := file.Enums().Get(i).Values()
		for j := range values.Len() {
			today = append(today, fmt.Sprintf("%s = %d", values.Get(j).Name(), values.Get(j).Number()))
		}
	}
	methods := file.Services().ByName("Control").Methods()
	for i := range methods.Len() {
		m := methods.Get(i)
		today = append(today, fmt.Sprintf("%s(%s) %s", m.FullName(), m.Input().Name(), m.Output().Name()))
	}
	// A receiver drops the whole of a message that is over one of these, so none may be raised either.
	for name, limit := range map[string]int{
		"candidates": model.MaxCandidates, "nodes": model.MaxNodes, "blocks": model.MaxBlocks, "networks": model.MaxNetworks,
		"API servers": model.MaxAPIServers, "balanced ports": model.MaxBalancedPorts,
	} {
		today = append(today, fmt.Sprintf("at most %d %s", limit, name))
	}
	frozen.Names(t, "testdata/promised.txt", today)
}

func typeOf(f protoreflect.FieldDescriptor) string {
	if f.Message() != nil {
		return string(f.Message().Name())
	}
	return f.Kind().String()
}

// The keys are those of keyrings.
func TestTheFirstDatagramsOpen(t *testing.T) {
	one, two := keyrings()
	seen := netip.MustParseAddrPort("203.0.113.7:7351")
	for name, message := range map[string]Message{
		"ping":  Ping{Tx: 1, Stalled: true, Active: true, Chosen: true},
		"pong":  Pong{Tx: 1, Payload: 1472, Grade: model.GradeVPN, Mbps: 1000, Seen: seen, Device: 2, CutOff: true, MAC: model.MAC{2, 3}},
		"offer": Offer{Version: 1, Echo: 2, Ask: true, Spare: 3, SpareEcho: 4, WantSpray: true, Spray: 5, NAT: model.NATHard, Candidates: []model.Candidate{{Addr: seen, Origin: model.OriginMapped}}},
		"knock": Knock{To: seen}, "bind": Bind{Tx: 1, Ticket: 2}, "bound": Bound{Tx: 1, Ticket: 2, Confirmed: true},
	} {
		sent := Envelope{From: 1, To: 2, Epoch: 7, Counter: 8, Message: message}
		if got, err := two.Open(frozenHex(t, name, must(one.Seal(sent)))); err != nil || !reflect.DeepEqual(got, sent) {
			t.Errorf("%+v is read as %+v, %v", sent, got, err)
		}
	}

	whole := []byte("\x04\x00\x00\x00a WireGuard message that is split")
	parts, _ := Split(nil, nil, whole, FragmentHeaderLen+20)
	var joiner Joiner
	var joined []byte
	for i, part := range parts {
		earlier := frozenHex(t, fmt.Sprint("fragment-", i), part)
		if joined = joiner.Add(earlier); !bytes.Equal(part, earlier) {
			t.Errorf("a fragment was %x, and is %x", earlier, part)
		}
	}
	if !bytes.Equal(joined, whole) {
		t.Errorf("the fragments give %q", joined)
	}
}

func frozenHex(t *testing.T, name string, today []byte) []byte {
	t.Helper()
	text := frozen.File(t, "testdata/v1/"+name+".hex", append(hex.AppendEncode(nil, today), '\n'))
	return must(hex.DecodeString(string(bytes.TrimSpace(text))))
}

// These travel as JSON inside the session.
func TestTheFirstPolicyMessagesOpen(t *testing.T) {
	key, members := policy.Key{Namespace: "shop", Name: "db"}, func(text string) []netip.AddrPort { return []netip.AddrPort{netip.MustParseAddrPort(text)} }
	frozen.JSON(t, "testdata/v1/policy-question.json", policy.Question{ID: 1, Pod: key, UID: "uid-1"})
	frozen.JSON(t, "testdata/v1/policy-message.json", policy.Message{
		Answers: map[uint64]policy.Assurance{1: policy.Current, 2: policy.Behind, 3: policy.Blind},
		Update: &policy.Update{
			Snapshot: true, InUse: true, Pods: map[policy.Key]*policy.LocalPod{key: {UID: "uid-1"}}, Policies: map[policy.Key]*policy.Resolved{key: nil},
			Groups: map[policy.GroupID]*policy.GroupChange{"web": {Add: members("10.42.2.7:0"), Remove: members("10.42.2.8:0")}},
		},
	})
}

func TestAViewOfALaterReleaseIsTaken(t *testing.T) {
	seen := netip.MustParseAddrPort("203.0.113.7:7351")
	want := model.Node{
		ID: 1, Name: "home", Blocks: []model.Block{{Prefix: netip.MustParsePrefix("10.42.1.0/24"), Carrier: 1, Kept: "a later reason"}},
		Presence: model.Presence{Candidates: []model.Candidate{{Addr: seen, Origin: model.OriginObserved}}},
	}
	node := EncodeNode(want)
	node.Presence.Nat, node.Presence.Candidates[0].Origin = 99, 99
	sent := &pb.Update{Nodes: []*pb.Node{node}, Ranges: &pb.Ranges{}}
	for _, part := range []proto.Message{sent, sent.Ranges, node, node.Blocks[0], node.Presence} {
		part.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 99, protowire.VarintType), 1))
	}
	var received pb.Update
	var update model.Update
	if err := errors.Join(proto.Unmarshal(must(proto.Marshal(sent)), &received), AppendUpdate(&update, &received)); err != nil || !reflect.DeepEqual(update.Nodes, []model.Node{want}) {
		t.Errorf("got %+v, %v", update.Nodes, err)
	}
}
