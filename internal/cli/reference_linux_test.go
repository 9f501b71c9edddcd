package cli

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/twillnet/twill/internal/frozen"
)

//go:generate go test -run ^(TestReferenceIsCurrent|TestNothingThatProgramsUseIsGone)$ . -update

const referenceHead = `# Command reference

Generated from the code by ` + "`go generate ./internal/cli`" + `. [Configuration](configuration.md) has the flags by topic, and the files.

- A flag can also be set by a variable (` + "`TWILL_CLUSTER_CIDR` for `--cluster-cidr`), or by its name as a key in the YAML file of `--config`" + `.
  The flag beats the variable, which beats the file.
- A flag with no value is a switch. Turn one off as in ` + "`--port-mapping=false`" + `.
- A command shown with ` + "`[-o json]` takes `-o` or `--output`, with `text` or `json`" + `.
- A failure is one line on standard error, and exit status 1.
- The default folders are those of Linux. [Windows](windows.md) has its own.
- Later releases [keep](upgrades.md#what-every-release-keeps) these commands, flags and JSON fields.
`

func TestReferenceIsCurrent(t *testing.T) {
	root, commands := everyCommand()
	var page strings.Builder
	page.WriteString(referenceHead)
	fmt.Fprintf(&page, "\nEvery command takes:\n\n%s\n| Command | Does |\n|---|---|\n", flagTable(flagsOf(root)))
	commands = slices.DeleteFunc(commands, func(cmd *cobra.Command) bool { return cmd.Hidden })
	for _, cmd := range commands {
		if cmd.Parent() == root {
			name := "`" + cmd.Name() + "`"
			if slices.Contains(pluginCommands, cmd.Name()) {
				name += " †"
			}
			fmt.Fprintf(&page, "| [%s](#twill-%s) | %s |\n", name, cmd.Name(), cell(cmd.Short))
		}
	}
	page.WriteString("\n† Also as [`kubectl twill`](laptop.md).\n")
	daemons := slices.DeleteFunc(slices.Clone(root.Commands()), func(cmd *cobra.Command) bool { return cmd.Name() != "agent" && cmd.Name() != "server" })
	for _, cmd := range commands {
		// The two daemons explain their own flags, and others refer to them.
		page.WriteString(section(cmd, slices.DeleteFunc(slices.Clone(daemons), func(d *cobra.Command) bool { return d == cmd || cmd == daemons[0] })))
	}
	frozen.Generated(t, "../../docs/cli.md", page.String(), "go generate ./internal/cli")
}

// everyCommand lists those below the root, depth first, with the ones that Windows adds.
func everyCommand() (root *cobra.Command, below []*cobra.Command) {
	root = newRoot(nil)
	root.AddCommand(describeService(newAgentCommand(new(globals)), newKubeProxyCommand(new(globals)), new(cobra.Command)))
	root.InitDefaultCompletionCmd()
	var walk func(*cobra.Command)
	walk = func(parent *cobra.Command) {
		for _, cmd := range parent.Commands() {
			below = append(below, cmd)
			walk(cmd)
		}
	}
	walk(root)
	return root, below
}

func section(cmd *cobra.Command, daemons []*cobra.Command) string {
	level, flags := "###", flagsOf(cmd)
	if cmd.Parent() == cmd.Root() {
		level = "##"
	} else if cmd.Parent().Name() == "completion" && cmd.Example == "" {
		return "" // cobra's own, whose help is a page for each shell
	}
	about := cmd.Long
	if about == "" {
		about = cmd.Short + "."
	}
	text := fmt.Sprintf("\n%s %s\n\n%s", level, cmd.CommandPath(), prose(strings.TrimSpace(about)))
	if len(cmd.Aliases) > 0 {
		text += " Also called `" + strings.Join(cmd.Aliases, "`, `") + "`."
	}
	text += "\n"
	if usage := usageOf(cmd); usage != cmd.CommandPath() {
		text += "\n    " + usage + "\n"
	}
	if cmd.Example != "" {
		text += "\nFor example:\n\n" + regexp.MustCompile(`(?m)^ {0,2}`).ReplaceAllString(cmd.Example, "    ") + "\n"
	}
	own, shared := withoutShared(flags, daemons)
	if len(own) > 0 {
		text += "\n" + flagTable(own)
	}
	return text + shared
}

func usageOf(cmd *cobra.Command) string {
	usage := cmd.Parent().CommandPath() + " " + strings.Replace(cmd.Use, " [flags]", "", 1)
	if cmd.HasSubCommands() && len(flagsOf(cmd)) == 0 {
		var names []string
		for _, sub := range cmd.Commands() {
			names = append(names, sub.Name())
		}
		usage += " " + strings.Join(names, "|")
	}
	if resultOf(cmd) != nil {
		usage += " [-o json]"
	}
	return usage
}

// flagsOf leaves out -o, which the usage line shows, and the flags that a manifest takes only to refuse them.
func flagsOf(cmd *cobra.Command) (flags []*pflag.Flag) {
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		if _, isOutput := flag.Value.(outputFlag); !flag.Hidden && !isOutput && !strings.HasPrefix(flag.Usage, "not in a manifest") {
			flags = append(flags, flag)
		}
	})
	return flags
}

// withoutShared only names the flags that another command has explained, where those are many.
func withoutShared(flags []*pflag.Flag, others []*cobra.Command) (own []*pflag.Flag, shared string) {
	const many = 6
	for _, other := range others {
		var names []string
		rest := slices.DeleteFunc(slices.Clone(flags), func(flag *pflag.Flag) bool {
			twin := other.LocalFlags().Lookup(flag.Name)
			same := twin != nil && !twin.Hidden && flagRow(twin) == flagRow(flag)
			if same {
				names = append(names, "`--"+flag.Name+"`")
			}
			return same
		})
		if path := other.CommandPath(); len(names) >= many {
			flags = rest
			shared += fmt.Sprintf("\nAs for [`%s`](#%s): %s.\n", path, strings.ReplaceAll(path, " ", "-"), strings.Join(names, ", "))
		}
	}
	return flags, shared
}

func flagTable(flags []*pflag.Flag) string {
	table := "| Flag | Default | Meaning |\n|---|---|---|\n"
	for _, flag := range flags {
		table += flagRow(flag)
	}
	return table
}

// toldDefault is one that a flag's help gives in words.
var toldDefault = regexp.MustCompile(` \(default:? (.*)\)$`)

func flagRow(flag *pflag.Flag) string {
	kind, meaning := pflag.UnquoteUsage(flag)
	name := "--" + flag.Name
	if flag.Shorthand != "" {
		name = "-" + flag.Shorthand + ", " + name
	}
	switch {
	case kind == "":
	case flag.NoOptDefVal != "":
		name += "[=" + strings.ToUpper(kind) + "]"
	default:
		name += " " + strings.ToUpper(kind)
	}
	var preset string
	if told := toldDefault.FindStringSubmatch(meaning); told != nil {
		preset, meaning = cell(told[1]), strings.TrimSuffix(meaning, told[0])
	} else if !slices.Contains([]string{"", "false", "[]"}, flag.DefValue) {
		preset = "`" + flag.DefValue + "`"
	}
	return fmt.Sprintf("| `%s` | %s | %s |\n", strings.ReplaceAll(name, "|", `\|`), preset, cell(meaning))
}

// literal finds what a terminal shows plainly and Markdown would not: quoted commands, flags, paths of Windows and wildcards.
var literal = regexp.MustCompile(`\B'[^']+'\B|\B--[a-z][-a-z0-9]*|\b[A-Z]:\\[^ ,)]*|\*`)

func prose(help string) string {
	return literal.ReplaceAllStringFunc(help, func(text string) string { return "`" + strings.Trim(text, "'") + "`" })
}

func cell(help string) string { return strings.ReplaceAll(prose(help), "|", `\|`) }
