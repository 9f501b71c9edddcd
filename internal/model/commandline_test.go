package model

import (
	"strings"
	"testing"
)

func TestAFlagsValues(t *testing.T) {
	for line, want := range map[string]string{
		"--cidr a --cidr=b,c --cidr-size 9": "a b c",
		"--other=--cidr x":                  "",
		"--cidr":                            "",
	} {
		if got := strings.Join(CommandLine(strings.Fields(line)).Values("--cidr"), " "); got != want {
			t.Errorf("%s: got %q, want %q", line, got, want)
		}
	}
}

func TestABooleanFlagGoesByItsLastUse(t *testing.T) {
	for line, want := range map[string]bool{
		"--on":                  true,
		"--on --other false":    true,
		"--on true":             true,
		"--on false --on":       true,
		"--on=false --on=true":  true,
		"--on true --on=False":  false,
		"--on false":            false,
		"--online --other true": false,
	} {
		if got := CommandLine(strings.Fields(line)).IsOn("--on"); got != want {
			t.Errorf("%s: got %v, want %v", line, got, want)
		}
	}
}
