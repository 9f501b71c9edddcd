package cli

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func TestEveryCommandOfTheManualExists(t *testing.T) {
	pages, _ := filepath.Glob("../../docs/*.md") // the pattern is sound
	command := regexp.MustCompile("(?m)(?:^ {4,}(?:\\$ )?|`)(?:sudo |bin/|kubectl )?twill ([a-z][^`|#\n]*)")
	root, checked := newRoot(nil), 0
	for _, page := range append(pages, "../../README.md") {
		text, err := os.ReadFile(page)
		if err != nil {
			t.Fatal(err)
		}
		for _, match := range command.FindAllStringSubmatch(string(text), -1) {
			words := strings.Fields(strings.NewReplacer("[", "", "]", "", `\`, "").Replace(match[1]))
			if words[0] == "service" || words[0] == "completion" { // one is Windows', and cobra adds the other when it runs
				continue
			}
			cmd, rest, err := root.Find(words)
			if checked++; err != nil || !cmd.Runnable() || cmd.HasSubCommands() && cmd.Args == nil && len(rest) > 0 {
				t.Errorf("%s: there is no command 'twill %s'", page, match[1])
				continue
			}
			for _, word := range rest {
				if word == "--" {
					break
				}
				if name, isFlag := strings.CutPrefix(word, "--"); isFlag && name != "help" && cmd.Flag(strings.Split(name, "=")[0]) == nil {
					t.Errorf("%s: '%s' has no %s", page, cmd.CommandPath(), word)
				}
			}
		}
	}
	if checked < 200 {
		t.Errorf("only %d commands were found", checked)
	}
}
