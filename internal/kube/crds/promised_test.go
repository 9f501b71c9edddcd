package crds

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/twillnet/twill/charts"
	"github.com/twillnet/twill/internal/frozen"
)

//go:generate go test . -update

type schema struct {
	Type       string
	Enum       []any
	Properties map[string]schema
	Items      *schema
}

func (s schema) fields(at string) (fields []string) {
	if len(s.Properties) == 0 && s.Items == nil {
		fields = append(fields, strings.TrimSpace(at+" "+s.Type))
	}
	for _, value := range s.Enum {
		fields = append(fields, fmt.Sprint(at, " = ", value))
	}
	for name, property := range s.Properties {
		fields = append(fields, property.fields(at+"."+name)...)
	}
	if s.Items != nil {
		fields = append(fields, s.Items.fields(at+"[]")...)
	}
	return fields
}

// The API server drops a stored field that a definition has lost.
func TestNoFieldOfAnObjectIsGone(t *testing.T) {
	var today []string
	for document := range strings.SplitSeq(YAML(), "\n---\n") {
		var definition struct {
			Spec struct {
				Scope    string
				Names    struct{ Kind, Plural string }
				Versions []struct {
					Name   string
					Served bool
					Schema struct{ OpenAPIV3Schema schema }
				}
			}
		}
		if err := yaml.Unmarshal([]byte(document), &definition); err != nil {
			t.Fatal(err)
		}
		spec := definition.Spec
		for _, version := range spec.Versions {
			if at := version.Name + " " + spec.Names.Kind + " "; version.Served {
				today = append(append(today, at+spec.Scope+" "+spec.Names.Plural), version.Schema.OpenAPIV3Schema.fields(at)...)
			}
		}
	}
	frozen.Names(t, "testdata/promised.txt", today)
}

func TestNoValueOfTheChartIsGone(t *testing.T) {
	text, err := charts.Files.ReadFile("twill/values.yaml")
	var values map[string]any
	if err := errors.Join(err, yaml.Unmarshal(text, &values)); err != nil {
		t.Fatal(err)
	}
	frozen.Names(t, "testdata/promised-values.txt", keys("", values))
}

func keys(at string, values map[string]any) (all []string) {
	for key, value := range values {
		inner, _ := value.(map[string]any)
		all = append(append(all, at+key), keys(at+key+".", inner)...)
	}
	return all
}
