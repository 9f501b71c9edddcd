package statefile

import (
	"reflect"
	"testing"
)

func TestReencodeKeepsOnlyWhatIsUnknown(t *testing.T) {
	type item struct {
		Name string `json:"name,omitempty"`
		Size int    `json:"size,omitempty"`
	}
	type record struct {
		Inner item   `json:"inner,omitzero"`
		List  []item `json:"list,omitempty"`
		On    bool   `json:"on,omitempty"`
	}
	for name, c := range map[string]struct {
		old  string
		next record
		want string
	}{
		"nothing unknown":            {`{"on":true}`, record{}, `{}`},
		"a known field is cleared":   {`{"on":true,"x":18446744073709551615}`, record{}, `{"x":18446744073709551615}`},
		"inside an object":           {`{"inner":{"size":1,"x":1}}`, record{Inner: item{Size: 2}}, `{"inner":{"size":2,"x":1}}`},
		"inside one that goes":       {`{"inner":{"size":1,"x":1}}`, record{}, `{}`},
		"inside one that seems void": {`{"inner":{"x":1}}`, record{Inner: item{Size: 2}}, `{"inner":{"size":2,"x":1}}`},
		"named items move and change": {
			`{"list":[{"name":"a","x":1},{"name":"b","x":2}]}`, record{List: []item{{"b", 5}, {"c", 0}}}, `{"list":[{"name":"b","size":5,"x":2},{"name":"c"}]}`,
		},
		"items with no name": {
			`{"list":[{"size":1,"x":1},{"size":2,"x":2}]}`, record{List: []item{{Size: 3}, {Size: 1}}}, `{"list":[{"size":3},{"size":1,"x":1}]}`,
		},
	} {
		got, err := Reencode(1, c.next, []byte(`{"version":1,"data":`+c.old+`}`))
		if data, _ := parse(got).(map[string]any); err != nil || !reflect.DeepEqual(data["data"], parse([]byte(c.want))) {
			t.Errorf("%s: got %s (%v), want %s", name, got, err, c.want)
		}
	}
	if _, err := Reencode(1, record{}, []byte(`{"version":2,"data":{}}`)); err == nil {
		t.Error("data of a newer format was replaced")
	}
}
