package cli

import (
	"encoding"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/twillnet/twill/internal/frozen"
)

// A flag's name is also its variable and its key in a config file.
func TestNothingThatProgramsUseIsGone(t *testing.T) {
	root, commands := everyCommand()
	var today []string
	for _, cmd := range append(commands, root) {
		path := cmd.CommandPath()
		today = append(today, path)
		for _, alias := range cmd.Aliases {
			today = append(today, cmd.Parent().CommandPath()+" "+alias)
		}
		cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
			if today = append(today, path+" --"+flag.Name); flag.Shorthand != "" {
				today = append(today, path+" -"+flag.Shorthand)
			}
		})
		if result := resultOf(cmd); result != nil {
			today = append(today, jsonFields(path+" prints ", result, nil)...)
		}
	}
	for _, name := range pluginCommands {
		today = append(today, pluginName+" "+name)
	}
	frozen.Names(t, "testdata/promised.txt", today)
}

// resultOf returns the type that a command prints as JSON, or nil.
func resultOf(cmd *cobra.Command) reflect.Type {
	if flag := cmd.LocalFlags().Lookup("output"); flag != nil {
		output, _ := flag.Value.(outputFlag)
		return output.result
	}
	return nil
}

// jsonFields lists each value below a type, as jq would name it, with its kind in JSON.
func jsonFields(at string, t reflect.Type, above []reflect.Type) (fields []string) {
	switch kind := t.Kind(); {
	case t.Implements(reflect.TypeFor[encoding.TextMarshaler]()), kind == reflect.String, kind == reflect.Slice && t.Elem().Kind() == reflect.Uint8:
		return []string{at + " string"}
	case kind == reflect.Bool:
		return []string{at + " boolean"}
	case kind >= reflect.Int && kind <= reflect.Float64:
		return []string{at + " number"}
	case kind == reflect.Pointer:
		return jsonFields(at, t.Elem(), above)
	case kind == reflect.Slice, kind == reflect.Array:
		return jsonFields(at+"[]", t.Elem(), above)
	case kind == reflect.Map:
		return jsonFields(at+".*", t.Elem(), above)
	case kind != reflect.Struct, slices.Contains(above, t):
		return []string{at + " object"}
	}
	for field := range t.Fields() {
		name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
		switch {
		case name == "-", !field.IsExported() && !field.Anonymous:
			continue
		case name != "":
			name = "." + name
		case !field.Anonymous:
			name = "." + field.Name
		}
		if slices.Contains(strings.Split(options, ","), "string") {
			field.Type = reflect.TypeFor[string]()
		}
		fields = append(fields, jsonFields(at+name, field.Type, append(above, t))...)
	}
	return fields
}
