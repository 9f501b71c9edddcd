// Package config fills in command-line flags from TWILL_* variables and a YAML file.
package config

import (
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/twillnet/twill/internal/model"
)

// SecretAnnotation marks a flag whose value no error may show. Only the
// annotation's presence counts.
const SecretAnnotation = "twill.dev/secret"

const (
	variablePrefix = "TWILL_"
	fileFlag       = "config"
	maxFileSize    = 1 << 20
)

// Apply sets each flag that the command line left alone from its variable in
// environ, or else from the file that the flag "config" names. The sources of
// one flag are never merged.
//
// known, which may be nil, reports whether a name such as "cluster-cidr" is a
// flag of another command. The file may hold those too, and they are ignored.
func Apply(flags *pflag.FlagSet, environ []string, known func(key string) bool) error {
	if err := applyVariables(flags, environ); err != nil {
		return err
	}
	file := flags.Lookup(fileFlag)
	if file == nil || file.Value.String() == "" {
		return nil
	}
	path := file.Value.String()
	text, err := ReadText(path, maxFileSize)
	if errors.Is(err, fs.ErrNotExist) && !file.Changed {
		return nil // nobody asked for the default file
	}
	if err != nil {
		return fmt.Errorf("--%s: %w", fileFlag, err)
	}
	if err := applyFile(vocabulary{flags: flags, known: known}, text); err != nil {
		return fmt.Errorf("%s: %w", model.OneLine(path), err)
	}
	return nil
}

// Override gives a flag a value in place of all that it has.
func Override(flags *pflag.FlagSet, name, value string) error {
	flag := flags.Lookup(name)
	if list, isList := flag.Value.(pflag.SliceValue); isList {
		if err := list.Replace(nil); err != nil {
			return err
		}
	}
	return set(flags, flag, CleanText(value))
}

func applyVariables(flags *pflag.FlagSet, environ []string) (err error) {
	values := make(map[string]string)
	for _, entry := range environ {
		name, value, _ := strings.Cut(entry, "=")
		values[name] = value
	}
	flags.VisitAll(func(flag *pflag.Flag) {
		name := variablePrefix + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		value := CleanText(values[name])
		if err != nil || flag.Changed || value == "" || isServiceLink(value) {
			return
		}
		if cause := set(flags, flag, value); cause != nil {
			err = fmt.Errorf("%s: %w", name, cause)
		}
	})
	return err
}

// isServiceLink recognises what Kubernetes puts in TWILL_PORT for a Service named twill.
func isServiceLink(value string) bool {
	return strings.HasPrefix(value, "tcp://") || strings.HasPrefix(value, "udp://")
}

func applyFile(names vocabulary, text string) error {
	settings, err := parse(text)
	if err != nil {
		return err
	}
	firstLine := make(map[string]int)
	for _, s := range settings {
		name, ok := names.resolve(s.key)
		switch {
		case !ok:
			return atLine(s.line, "%w", names.unknown(s))
		case firstLine[name] != 0:
			return atLine(s.line, "%s is already set on line %d: keep one of the two", name, firstLine[name])
		case name == fileFlag:
			return atLine(s.line, "a config file cannot name another: remove the key %s", fileFlag)
		}
		firstLine[name] = s.line
		if flag := names.flags.Lookup(name); flag != nil && !flag.Changed {
			if err := applySetting(names.flags, flag, s); err != nil {
				return err
			}
		}
	}
	return nil
}

func applySetting(flags *pflag.FlagSet, flag *pflag.Flag, s setting) error {
	if _, many := flag.Value.(pflag.SliceValue); s.collection && !many {
		return atLine(s.line, "%s takes one value, not a list or a map: write it after the colon, in quotes if it starts with a bracket", flag.Name)
	}
	for _, v := range s.values {
		if err := set(flags, flag, v.text); err != nil {
			return atLine(v.line, "%w", err)
		}
	}
	return nil
}

func set(flags *pflag.FlagSet, flag *pflag.Flag, value string) error {
	isBool := flag.Value.Type() == "bool"
	if isBool {
		value = plainBool(value)
	}
	err := flags.Set(flag.Name, value)
	switch {
	case err == nil:
		return nil
	case isBool:
		return fmt.Errorf("invalid value for %s: write true or false", flag.Name)
	case isSecret(flag):
		// The cause may quote any part of the value, so none of it is kept.
		return fmt.Errorf("invalid value for %s (not shown, as it is secret): copy it again, whole", flag.Name)
	case swallowedSecret(flags, value):
		return fmt.Errorf("invalid value for %s, which seems to hold another setting: start each key on its own line, without indentation", flag.Name)
	}
	if cause := errors.Unwrap(err); cause != nil {
		err = cause // pflag's own wrapping speaks of a command-line argument
	}
	// Not errors.As: a flag type that wraps this error has said something better.
	if number, ok := err.(*strconv.NumError); ok { //nolint:errorlint // see above
		return fmt.Errorf("invalid value for %s (%w): write a plain number that fits %s", flag.Name, number.Err, flag.Value.Type())
	}
	return fmt.Errorf("invalid value for %s: %s", flag.Name, model.OneLine(err.Error()))
}

func plainBool(value string) string {
	switch value = strings.ToLower(value); value {
	case "yes", "y", "on":
		return "true"
	case "no", "n", "off":
		return "false"
	}
	return value
}

func isSecret(flag *pflag.Flag) bool {
	_, ok := flag.Annotations[SecretAnnotation]
	return ok
}

// swallowedSecret reports whether value holds something like "token:abc", as
// it does when that line is indented under another key.
func swallowedSecret(flags *pflag.FlagSet, value string) (found bool) {
	flags.VisitAll(func(flag *pflag.Flag) {
		if isSecret(flag) && !found {
			found = regexp.MustCompile(regexp.QuoteMeta(squash(flag.Name)) + `["']?[\s:=]`).MatchString(squash(value))
		}
	})
	return found
}

func atLine(line int, format string, args ...any) error {
	return fmt.Errorf("line %d: %w", line, fmt.Errorf(format, args...))
}
