package cli

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/twillnet/twill/internal/footprint"
	"github.com/twillnet/twill/internal/hostnet"
	"github.com/twillnet/twill/internal/uninstall"
)

func newUninstallCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use: "uninstall", Short: "Leave this machine as it was before twill", Args: takes(0, 0),
		Long: `Leave this machine as it was before twill. Stop twill first, unless it is a Windows service.

Pods that still run lose their network. A server's store is kept, unless --delete-cluster is given.`,
	}
	usual := footprint.CNI{ConfDir: defaultCNIConfDir, BinDir: defaultCNIBinDir}
	o := uninstall.Options{CNI: usual}
	flags := cmd.Flags()
	flags.BoolVar(&o.DeleteCluster, "delete-cluster", false, "also delete a server's store, and with it the cluster's keys and members")
	flags.BoolVar(&o.KeepState, "keep-state", false, "keep the node's keys and a server's store, so that twill can return as the same member")
	flags.Var(single(&o.CNI.ConfDir, "dir", parsePath), "cni-conf-dir", "where the CNI config is, if the data directory is lost")
	flags.Var(single(&o.CNI.BinDir, "dir", parsePath), "cni-bin-dir", "where the CNI plugin is, if the data directory is lost")
	return reporting(cmd,
		func(context.Context, []string) (uninstall.Report, error) {
			if o.KeepState && o.DeleteCluster {
				return uninstall.Report{}, errors.New("--keep-state keeps what --delete-cluster deletes: use one")
			}
			if err := hostnet.CheckPrivilege(); err != nil {
				return uninstall.Report{}, err
			}
			o.DataDir, o.CNIGiven = g.dataDir, o.CNI != usual
			return uninstall.Run(o)
		},
		printUninstall)
}

func printUninstall(p *printer, r uninstall.Report) {
	for _, item := range r.Removed {
		p.line("%s %s %s", either(item.Kind == "sysctl", "Restored", "Removed"), item.Kind, item.Name)
	}
	if len(r.Removed) == 0 {
		p.line("There was nothing to remove.")
	}
	if r.KeptStore != "" {
		p.line("The cluster's store is kept in %s. To delete it too, run 'twill uninstall --delete-cluster'.", r.KeptStore)
	}
	if r.StillListed {
		p.line("The cluster still lists this node. To free its name and addresses, run 'twill delete node NAME' on the server.")
	}
	for _, warning := range r.Warnings {
		p.warn("%s", warning)
	}
}
