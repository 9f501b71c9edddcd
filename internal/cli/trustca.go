package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/twillnet/twill/internal/agent"
	"github.com/twillnet/twill/internal/config"
	"github.com/twillnet/twill/internal/datadir"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/pki"
)

func newTrustCACommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use: "trust-ca PIN", Short: "Make this node trust its cluster's new CA; stop twill first", Args: takes(1, 1),
		Long: `Make this node trust its cluster's new CA, and no other. Stop twill first.

PIN is what 'twill snapshot restore --new-ca' printed. Any token of the new CA will do too.
The node keeps its keys, its blocks and its pods.`,
	}
	type trust struct {
		Node model.NodeName `json:"node"`
		Pin  pki.Pin        `json:"pin"`
	}
	return reporting(cmd,
		func(_ context.Context, args []string) (trust, error) {
			pin, err := pki.ParsePin(config.CleanText(args[0]))
			if err != nil {
				return trust{}, err
			}
			dir, err := datadir.Open(g.dataDir)
			if err != nil {
				return trust{}, err
			}
			defer dir.Close()
			name, err := agent.TrustCA(dir.Path, pin)
			return trust{name, pin}, err
		},
		func(p *printer, t trust) {
			p.line("Node %s trusts the CA %s. Start twill again, without any token of the old CA.", t.Node, t.Pin)
		})
}
