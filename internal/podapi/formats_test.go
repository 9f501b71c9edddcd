package podapi

import (
	"bytes"
	"errors"
	"io"
	"net/netip"
	"reflect"
	"testing"

	"github.com/twillnet/twill/internal/frozen"
	"github.com/twillnet/twill/internal/model"
)

// A plugin that has started may meet the agent of the release before or after its own.
func TestTheFirstMessagesAreUnderstood(t *testing.T) {
	addr, attachment := netip.MustParseAddr, Attachment{ContainerID: "c", IfName: "eth0"}
	for _, request := range []Request{
		{
			Op: OpLease, Network: "twill", Attachment: attachment, Pod: Pod{Namespace: "shop", Name: "db", UID: "uid-1"}, Sandbox: "namespace-1",
			Ports: []model.PortMapping{{Protocol: model.TCP, HostIP: addr("192.0.2.1"), HostPort: 8080, ContainerPort: 80}},
			DNS:   DNS{Domain: "cluster.local", Servers: []string{"10.43.0.10"}, Searches: []string{"svc.cluster.local"}, Options: []string{"ndots:5"}},
		},
		{Op: OpRelease, Attachment: attachment}, {Op: OpCheck, Attachment: attachment}, {Op: OpStatus},
		{Op: OpCollect, Network: "twill", Keep: []Attachment{attachment}},
	} {
		mustStayUnderstood(t, "request-"+string(request.Op), request, ReadRequest)
	}
	mustStayUnderstood(t, "reply", Reply{Lease: Lease{Addresses: []Address{{IP: addr("10.42.1.2"), Gateway: addr("10.42.1.1"), Bits: 24}}, MTU: 1440, MAC: []byte{2, 0, 0, 0, 0, 1}}}, ReadReply)
	for _, reason := range []Reason{NotReady, Full, Unknown, Failed} {
		mustStayUnderstood(t, "reply-"+string(reason), Reply{Error: &Error{Reason: reason, Message: "why"}}, ReadReply)
	}
}

func mustStayUnderstood[T Request | Reply](t *testing.T, name string, message T, read func(io.Reader) (T, error)) {
	t.Helper()
	var today bytes.Buffer
	err := Write(&today, message)
	earlier := frozen.File(t, "testdata/v1/"+name+".json", today.Bytes())
	if err := errors.Join(err, frozen.Covers(today.Bytes(), earlier)); err != nil {
		t.Errorf("%s: %v", name, err)
	}
	later := bytes.Replace(earlier, []byte(`"body":{`), []byte(`"later":1,"body":{"later":{},`), 1)
	for _, line := range [][]byte{earlier, later} {
		if got, err := read(bytes.NewReader(line)); err != nil || !reflect.DeepEqual(got, message) {
			t.Errorf("%s is read as %+v, %v", line, got, err)
		}
	}
}
