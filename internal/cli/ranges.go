package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/api/v1alpha1"
	"github.com/twillnet/twill/internal/config"
	"github.com/twillnet/twill/internal/objectfile"
)

func newApplyCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use: "apply -f FILE", Short: "Add pod ranges, or change their selectors (on a server)", Args: takes(0, 0),
		Example: "  twill apply -f clustercidr.yaml",
	}
	var files []string
	cmd.Flags().VarP(listValue[string]{target: &files, kind: "file", parse: parsePath, split: whole},
		"filename", "f", "YAML or JSON with ClusterCIDRs, or - for standard input; can be repeated")
	return reporting(cmd,
		func(ctx context.Context, _ []string) ([]admin.Applied, error) {
			all, err := readObjects(ctx, files, cmd.InOrStdin())
			if err != nil {
				return nil, err
			}
			return g.client().Apply(ctx, all)
		},
		func(p *printer, applied []admin.Applied) {
			for _, a := range applied {
				if p.line("clustercidr/%s %s", a.Name, a.Result); a.Warning != "" {
					p.warn("%s: %s", a.Name, a.Warning)
				}
			}
		})
}

func readObjects(ctx context.Context, files []string, stdin io.Reader) (all []v1alpha1.ClusterCIDR, err error) {
	if len(files) == 0 {
		return nil, errors.New("no file is given: add -f FILE, or -f - for standard input")
	}
	for _, file := range files {
		text, err := input(file).read(ctx, stdin, objectfile.MaxFileSize)
		if err != nil {
			return nil, err
		}
		found, err := objectfile.Parse(text)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", input(file), err)
		}
		all = append(all, found...)
	}
	return all, nil
}

func newGetRangesCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{Use: "clustercidrs [NAME]", Aliases: []string{"clustercidr", "cc"}, Short: "List the pod ranges (on a server)", Args: takes(0, 1)}
	return reporting(cmd,
		func(ctx context.Context, args []string) ([]v1alpha1.ClusterCIDR, error) {
			ranges, err := g.client().ClusterCIDRs(ctx)
			if err != nil || len(args) == 0 {
				return ranges, err
			}
			for i, r := range ranges {
				if r.Metadata.Name == rangeName(args[0]) {
					return ranges[i : i+1], nil
				}
			}
			return nil, fmt.Errorf("there is no ClusterCIDR %.80q: 'twill get clustercidrs' lists them", args[0])
		}, printRanges)
}

func rangeName(text string) string { return strings.ToLower(config.CleanText(text)) }

func printRanges(p *printer, ranges []v1alpha1.ClusterCIDR) {
	p.row("NAME", "IPV4", "IPV6", "HOSTBITS", "STATE", "NODES", "USED", "FREE")
	for _, r := range ranges {
		spec, s := r.Spec, r.Status
		bits := either(spec.PerNodeHostBits == 0, "", strconv.Itoa(spec.PerNodeHostBits))
		if spec.PerNodeHostBitsIPv6 != 0 {
			bits += "," + strconv.Itoa(spec.PerNodeHostBitsIPv6)
		}
		p.row(r.Metadata.Name, spec.IPv4, spec.IPv6, bits, string(s.State), strconv.Itoa(s.MatchingNodes), strconv.FormatInt(s.BlocksUsed, 10), strconv.FormatInt(s.BlocksFree, 10))
	}
	for _, r := range ranges {
		if r.Status.State != v1alpha1.StateActive || len(r.Status.Held) > 0 {
			p.line("\n%s: %s.", r.Metadata.Name, r.Status.Message)
			printHeld(p, r.Status.Held)
		}
	}
}

func printHeld(p *printer, held []v1alpha1.HeldBlock) {
	for _, b := range held {
		p.line("  %s holds %s: %s.", b.Node, b.Block, b.Why)
	}
}

func newDeleteRangeCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use: "clustercidr NAME", Aliases: []string{"clustercidrs", "cc"}, Args: takes(1, 1),
		Short: "Retire a pod range: new pods stay out, and it goes when its last pod does (on a server)",
	}
	return reporting(cmd,
		func(ctx context.Context, args []string) (admin.Retirement, error) {
			return g.client().DeleteClusterCIDR(ctx, rangeName(args[0]))
		},
		func(p *printer, r admin.Retirement) {
			if r.Gone {
				p.line("clustercidr/%s deleted", r.Name)
				return
			}
			p.line("clustercidr/%s is being deleted: %s.", r.Name, r.Message)
			printHeld(p, r.Held)
		})
}
