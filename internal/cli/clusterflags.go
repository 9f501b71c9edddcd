package cli

import "github.com/spf13/pflag"

// clusterFlags choose a cluster as kubectl's do.
type clusterFlags struct{ kubeconfig, kubeContext string }

// addClusterFlags takes the help for --kubeconfig, which says what the command wants with the cluster.
func addClusterFlags(flags *pflag.FlagSet, c *clusterFlags, usage string) {
	flags.Var(single(&c.kubeconfig, "file", parsePath), "kubeconfig", usage)
	flags.Var(single(&c.kubeContext, "name", parseText), "context", "the context to use in --kubeconfig (default: its current one)")
}
