package preflight

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"unicode"

	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/survey"
)

// MaxFileSize allows for 5,000 Nodes with their lists of images, as kubectl prints them.
const MaxFileSize = 128 << 20

const (
	// maxObjects allows for the blocks of 5,000 Calico nodes.
	maxObjects = 100_000
	// maxObjectSize is twice what etcd would store.
	maxObjectSize = 3 << 20
)

var errTooLarge = fmt.Errorf("an object is larger than %d MiB", maxObjectSize>>20)

const saveAgain = "save it with 'kubectl get nodes -o yaml'"

// Parse reads YAML or JSON: a List, one object, or several documents. There must be a Node among them.
func Parse(ctx context.Context, text string) (survey.Facts, error) {
	text = strings.ReplaceAll(text, "\u00a0", " ") // as copied from a web page
	// Support threads have it in a fence.
	if fenced, ok := strings.CutPrefix(strings.TrimSpace(text), "```"); ok {
		text = strings.TrimRight(strings.TrimLeftFunc(fenced, unicode.IsLetter), "`")
	}
	var documents []document
	var err error
	// A text that begins as JSON does may still be YAML, in its flow style.
	if start := strings.TrimLeft(text, "[{ \t\n"); strings.HasPrefix(start, `"`) && strings.ContainsAny(text[:len(text)-len(start)], "[{") {
		documents, err = decodeJSON(ctx, text)
	} else {
		documents, err = decodeYAML(ctx, text)
	}
	var facts survey.Facts
	if err == nil {
		facts, err = factsOf(documents)
	}
	if err != nil && ctx.Err() == nil {
		return facts, fmt.Errorf("%s: %s", model.OneLine(err.Error()), saveAgain)
	}
	return facts, ctx.Err()
}

func checkCount(objects int) error {
	if objects > maxObjects {
		return fmt.Errorf("it has more than %d objects", maxObjects)
	}
	return nil
}

func factsOf(documents []document) (facts survey.Facts, _ error) {
	var all []object
	// kubectl prints a list's kind after its items, so a file that was cut short lacks it.
	begun, ended := false, false
	for _, document := range documents {
		kind, isList := strings.CutSuffix(document.Kind, "List")
		if !isList && document.Items == nil {
			all = append(all, document.object)
			continue
		}
		begun, ended = true, ended || isList
		for _, item := range document.Items {
			if item.Kind == "" { // as the API server sends them
				item.Kind = kind
			}
			all = append(all, item)
		}
	}
	if err := checkCount(len(all)); err != nil {
		return facts, err
	}
	seen := map[string]*object{}
	for i := range all {
		o := &all[i]
		if o.Kind == "" && o.Metadata.Name != "" {
			return facts, fmt.Errorf("the object %.80q has no kind", o.Metadata.Name)
		}
		name, _ := model.ParseNodeName(o.Metadata.Name)
		key := o.Kind + " " + string(name)
		if before := seen[key]; before != nil && o.Kind == "Node" && !reflect.DeepEqual(before, o) {
			return facts, fmt.Errorf("it has two different Nodes called %s", name)
		} else if before != nil {
			continue // saved twice
		}
		seen[key] = o
		switch err := o.addTo(&facts); {
		case err == nil || o.Kind == "": // an empty document
		case errors.Is(err, errOtherKind):
			facts.Unread = map[survey.Source]string{"other objects": "they were passed over, such as " + err.Error()}
		default:
			return facts, err
		}
	}
	switch {
	case len(facts.Nodes) == 0 && len(all) > 0 && all[0].Kind != "":
		return facts, fmt.Errorf("it holds a %.60q, and no Node", all[0].Kind)
	case len(facts.Nodes) == 0:
		return facts, errors.New("it holds no Node")
	case begun && !ended:
		facts.Unread = map[survey.Source]string{survey.Nodes: "the list has no kind, so the file may have been cut short: " + saveAgain}
	}
	return facts, nil
}
