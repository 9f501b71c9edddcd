package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/twillnet/twill/build/checkout"
)

// A target is a platform with, on Linux, what deb and rpm call its processor.
type target struct {
	checkout.Platform
	debArch, rpmArch string
}

var targets = []target{
	{checkout.Platform{OS: "linux", Arch: "amd64"}, "amd64", "x86_64"},
	{checkout.Platform{OS: "linux", Arch: "arm64"}, "arm64", "aarch64"},
	{checkout.Platform{OS: "linux", Arch: "arm"}, "armhf", "armv7hl"},
	{Platform: checkout.Platform{OS: "windows", Arch: "amd64"}},
	{Platform: checkout.Platform{OS: "darwin", Arch: "amd64"}},
	{Platform: checkout.Platform{OS: "darwin", Arch: "arm64"}},
}

func (t target) archName() string {
	if t.Arch == "arm" {
		return "armv7"
	}
	return t.Arch
}

func (t target) String() string { return t.OS + "/" + t.archName() }

// chooseTargets takes a list of targets and systems. An empty one is all of them.
func chooseTargets(only string) ([]target, error) {
	words := strings.Fields(strings.ReplaceAll(only, ",", " "))
	for _, word := range words {
		if !slices.ContainsFunc(targets, func(t target) bool { return word == t.OS || word == t.String() }) {
			return nil, fmt.Errorf("there is no target %q: set ONLY to some of %v, or to a system alone", word, targets)
		}
	}
	return slices.DeleteFunc(slices.Clone(targets), func(t target) bool {
		return len(words) > 0 && !slices.Contains(words, t.OS) && !slices.Contains(words, t.String())
	}), nil
}
