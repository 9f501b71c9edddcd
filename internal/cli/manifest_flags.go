package cli

import (
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/spf13/pflag"

	"github.com/twillnet/twill/internal/config"
	"github.com/twillnet/twill/internal/kube/manifest"
)

// sharedFlags are those of an agent's flags that a server uses even with no agent of its own.
var sharedFlags = []string{"log-level", "node-port"}

// A passedFlag is a server's or an agent's flag that "twill manifest" passes on. It keeps the text
// as given, because a parsed value need not print as something that parses the same.
type passedFlag struct {
	pflag.Value
	name              string
	toServer, toAgent bool
	cure              string // set if the flag has no place in a manifest
	texts             []string
}

func (f *passedFlag) Set(text string) error {
	if f.cure == "" {
		if err := f.Value.Set(text); err != nil {
			return err
		}
	}
	f.texts = append(f.texts, text)
	return nil
}

// A passedList is still a pflag.SliceValue, so that a config file may give it a list.
type passedList struct {
	*passedFlag
	pflag.SliceValue
}

func (f *passedFlag) takeOver(flag *pflag.Flag) {
	if many, ok := flag.Value.(pflag.SliceValue); ok {
		flag.Value = passedList{f, many}
	} else {
		flag.Value = f
	}
}

type passedFlags []*passedFlag

// passFlagsOn adds the daemons' flags to flags, but for the names that it already has.
func passFlagsOn(flags, server, agent *pflag.FlagSet) (passed passedFlags) {
	cures := manifest.RefusedFlags()
	add := func(flag *pflag.Flag) {
		if flags.Lookup(flag.Name) != nil {
			return
		}
		f := &passedFlag{Value: flag.Value, name: flag.Name, toAgent: agent.Lookup(flag.Name) != nil, cure: cureFor(flag, cures)}
		f.toServer = !f.toAgent || slices.Contains(sharedFlags, f.name)
		if f.cure != "" {
			flag.Usage = "not in a manifest: " + f.cure
		}
		f.takeOver(flag)
		flags.AddFlag(flag)
		passed = append(passed, f)
	}
	agent.VisitAll(add)
	server.VisitAll(add)
	return passed
}

func cureFor(flag *pflag.Flag, cures map[string]string) string {
	_, secret := flag.Annotations[config.SecretAnnotation]
	switch {
	case cures[flag.Name] != "":
		return cures[flag.Name]
	case secret:
		return "leave it out, as anyone who can list pods would see it"
	case flag.Value.Type() == "file":
		return "leave it out, as the pods would not see that file"
	}
	return ""
}

// collect returns the flags that were given, by who gets them.
func (passed passedFlags) collect() (server, agent manifest.Flags, err error) {
	server, agent = manifest.Flags{}, manifest.Flags{}
	for _, f := range passed {
		if len(f.texts) == 0 {
			continue
		}
		if f.cure != "" {
			return nil, nil, fmt.Errorf("--%s has no place in a manifest: %s", f.name, f.cure)
		}
		if text := strings.Join(f.texts, " "); !utf8.ValidString(text) || strings.ContainsRune(text, 0) {
			return nil, nil, fmt.Errorf("--%s holds bytes that are not text: type it again, in UTF-8", f.name)
		}
		if f.toServer {
			server[f.name] = f.chartValue()
		}
		if f.toAgent {
			agent[f.name] = f.chartValue()
		}
	}
	return server, agent, nil
}

func (f *passedFlag) chartValue() any {
	if _, many := f.Value.(pflag.SliceValue); many {
		return f.texts
	}
	if kind := f.Type(); kind == "bool" || kind == "dir" || kind == "port" || kind == metricsKind {
		return f.String() // the chart reads these itself, and knows nothing of pasted quotes or of "True"
	}
	return f.texts[len(f.texts)-1]
}
