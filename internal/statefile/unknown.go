package statefile

import (
	"bytes"
	"encoding/json"
	"reflect"
	"slices"
)

// Reencode is Encode for a value that replaces the old data. It keeps the fields that a later
// release has added there and T lacks, so that running this one for a while loses none of them.
func Reencode[T any](version int, value T, old []byte) ([]byte, error) {
	next, err := Encode(version, value)
	if err != nil {
		return nil, err
	}
	before, err := Decode[T]("the data to be replaced", old, version)
	if err != nil {
		return nil, err
	}
	known, err := Encode(version, before)
	if err != nil || bytes.Equal(known, old) {
		return next, err
	}
	return json.Marshal(keepUnknown(parse(next), parse(known), parse(old)))
}

// parse takes what has been decoded or encoded before, and keeps its numbers exact.
func parse(data []byte) (tree any) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	_ = decoder.Decode(&tree)
	return tree
}

// keepUnknown adds to next what old has and known lacks. known is old as this release would write it.
// What was inside something that next no longer has goes with it.
func keepUnknown(next, known, old any) any {
	switch next := next.(type) {
	case map[string]any:
		known, _ := known.(map[string]any)
		old, _ := old.(map[string]any)
		for key, was := range old {
			_, isKnown := known[key]
			if now, stays := next[key]; stays {
				next[key] = keepUnknown(now, known[key], was)
			} else if !isKnown {
				next[key] = was
			}
		}
	case []any:
		known, _ := known.([]any)
		old, _ := old.([]any)
		for i, now := range next {
			if j := slices.IndexFunc(known, func(was any) bool { return isSameItem(was, now) }); j >= 0 && len(known) == len(old) {
				next[i] = keepUnknown(now, known[j], old[j])
			}
		}
	}
	return next
}

// isSameItem goes by the name of a list's item or, if it has none, by all that is known of it.
func isSameItem(a, b any) bool {
	first, _ := a.(map[string]any)
	second, _ := b.(map[string]any)
	if name, isNamed := first["name"].(string); isNamed {
		return second["name"] == name
	}
	return reflect.DeepEqual(a, b)
}
