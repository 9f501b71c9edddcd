package cli

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/spf13/pflag"

	"github.com/twillnet/twill/internal/config"
)

// This file parses flags' values once, at the edge, as people type and paste them.

type singleValue[T comparable] struct {
	target *T
	kind   string
	parse  func(string) (T, error)
}

// single is a flag with one value, whose default is what target holds.
func single[T comparable](target *T, kind string, parse func(string) (T, error)) pflag.Value {
	return singleValue[T]{target: target, kind: kind, parse: parse}
}

func (v singleValue[T]) Type() string { return v.kind }

func (v singleValue[T]) String() string {
	var zero T
	if *v.target == zero {
		return ""
	}
	return fmt.Sprint(*v.target)
}

func (v singleValue[T]) Set(text string) error {
	value, err := v.parse(config.CleanText(text))
	if err == nil {
		*v.target = value
	}
	return err
}

type listValue[T any] struct {
	target *[]T
	kind   string
	split  func(string) []string
	parse  func(string) (T, error)
}

// list is a flag that can be repeated, or given several values between commas or spaces.
func list[T any](target *[]T, kind string, parse func(string) (T, error)) pflag.Value {
	return listValue[T]{target: target, kind: kind, parse: parse, split: splitList}
}

func splitList(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

func (v listValue[T]) Type() string             { return v.kind }
func (v listValue[T]) String() string           { return strings.Join(v.GetSlice(), ",") }
func (v listValue[T]) Append(text string) error { return v.Set(text) }

func (v listValue[T]) Set(text string) error {
	for _, item := range v.split(config.CleanText(text)) {
		value, err := v.parse(config.CleanText(item))
		if err != nil {
			return err
		}
		*v.target = append(*v.target, value)
	}
	return nil
}

func (v listValue[T]) Replace(texts []string) error {
	*v.target = nil
	for _, text := range texts {
		if err := v.Set(text); err != nil {
			return err
		}
	}
	return nil
}

func (v listValue[T]) GetSlice() (texts []string) {
	for _, value := range *v.target {
		texts = append(texts, fmt.Sprint(value))
	}
	return texts
}

func parseText(text string) (string, error) { return text, nil }

func parsePath(text string) (string, error) {
	if text == "" {
		return "", errors.New("the path is empty: give one, or leave the flag out")
	}
	return text, nil
}

func parsePort(text string) (uint16, error) {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || port == 0 {
		return 0, errors.New("not a port: give a number from 1 to 65535")
	}
	return uint16(port), nil
}

func parseRange(text string) (netip.Prefix, error) {
	prefix, err := netip.ParsePrefix(text)
	if err != nil || prefix.Addr().Is4In6() {
		return prefix, errors.New("not a range: write one such as 10.42.0.0/16 or fd42::/56")
	}
	if prefix != prefix.Masked() {
		return prefix, fmt.Errorf("%s does not start at its range's first address: write %s", prefix, prefix.Masked())
	}
	return prefix, nil
}

// parseDuration also takes days, as lifetimes are often given in them.
func parseDuration(text string) (time.Duration, error) {
	text = strings.ToLower(strings.ReplaceAll(text, " ", ""))
	const longest = 100 * 365
	if number, ok := strings.CutSuffix(text, "d"); ok {
		if days, err := strconv.ParseUint(number, 10, 16); err == nil && days <= longest {
			return time.Duration(days) * 24 * time.Hour, nil
		}
	}
	d, err := time.ParseDuration(text)
	if err != nil || d < 0 {
		return 0, errors.New("not a length of time: write one such as 30m, 24h or 90d")
	}
	return d, nil
}

type label struct{ key, value string }

func (l label) String() string { return l.key + "=" + l.value }

// labelMap lets the last of a key's values stand.
func labelMap(labels []label) map[string]string {
	values := map[string]string{}
	for _, l := range labels {
		values[l.key] = l.value
	}
	return values
}

func parseLabel(text string) (label, error) {
	key, value, ok := strings.Cut(text, "=")
	if !ok {
		return label{}, errors.New("not a label: write KEY=VALUE")
	}
	return label{key: key, value: value}, nil
}
