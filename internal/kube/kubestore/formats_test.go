package kubestore

import (
	"errors"
	"reflect"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/twillnet/twill/internal/frozen"
	"github.com/twillnet/twill/internal/store"
)

func TestTheFirstObjectsOpen(t *testing.T) {
	for file, c := range map[string]struct {
		form   form
		record store.Record
	}{
		"record":        {asRecord, store.Record{Kind: "block", Name: "10.42.1.0/24", Value: []byte(`{"version":1,"data":{}}`)}},
		"record-binary": {asRecord, store.Record{Kind: "node", Name: "home", Value: []byte{0, 255}}},
		"secret":        {asSecret, store.Record{Kind: "cluster", Name: "ca", Value: []byte(`{"version":1,"data":{}}`)}},
	} {
		objects := collection{kind: c.record.Kind, form: c.form}
		today, err := objects.encode(c.record).MarshalJSON()
		earlier, object := frozen.File(t, "testdata/v1/"+file+".json", today), new(unstructured.Unstructured)
		if err := errors.Join(err, frozen.Covers(today, earlier), object.UnmarshalJSON(earlier)); err != nil {
			t.Errorf("%s: %v", file, err)
		}
		read, ok := objects.decode(object)
		if read.Version = ""; !ok || !reflect.DeepEqual(read, c.record) {
			t.Errorf("%s is read as %+v, %v", file, read, ok)
		}
	}
}
