package cli

import (
	"errors"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/twillnet/twill/internal/gateway"
	"github.com/twillnet/twill/internal/kube/exposures"
	"github.com/twillnet/twill/internal/kube/manifest"
)

func newKubeconfigCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "kubeconfig NAME", Short: "Print a kubeconfig for an Exposure, after checking that it works from here", Args: takes(1, 1),
		Long: `Print a kubeconfig for an Exposure, after checking that it works from here.

Its credentials are those of --from or --from-secret. With neither, they are a new
client certificate, signed by the CA in the Exposure's certificate.caSecret.`,
		Example: "  twill kubeconfig tenant-a -n tenant-a > tenant-a.kubeconfig",
	}
	r := gateway.Request{User: "twill-admin", Lifetime: 24 * time.Hour}
	var cluster clusterFlags
	var namespace string
	flags := cmd.Flags()
	flags.VarP(single(&namespace, "name", manifest.ParseNamespace), "namespace", "n", "the Exposure's namespace (default: the context's)")
	addClusterFlags(flags, &cluster, "the kubeconfig of the hosting cluster (default: as kubectl does)")
	flags.BoolVar(&r.Private, "private", false, "use the private address, for a machine on the load balancer's network")
	flags.Var(single(&r.File, "file", parsePath), "from", "a kubeconfig of the tenant's cluster, to take the CA and the user from")
	flags.Var(single(&r.Secret, "name", manifest.ParseSecretName), "from-secret", "a Secret in the Exposure's namespace that holds such a kubeconfig")
	flags.Var(single(&r.SecretKey, "key", parseText), "from-key", "the key of the kubeconfig in --from-secret (default: its only kubeconfig)")
	flags.Var(single(&r.User, "name", parseText), "user", "the new certificate's user")
	flags.Var(list(&r.Groups, "name", parseText), "group", "a group of the new certificate's user; can be repeated (default: system:masters, unless --user is given)")
	flags.Var(single(&r.Lifetime, "duration", parseLifetime), "ttl", "how long the new certificate lasts; it cannot be revoked")

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		switch {
		case r.File != "" && r.Secret != "":
			return errors.New("both --from and --from-secret are given: use one")
		case r.SecretKey != "" && r.Secret == "":
			return errors.New("--from-key is a key of a Secret: add --from-secret")
		case r.File+r.Secret != "" && (flags.Changed("user") || flags.Changed("group") || flags.Changed("ttl")):
			return errors.New("--user, --group and --ttl are for a new certificate: leave them out, or --from and --from-secret")
		case r.User == "":
			return errors.New("--user is empty: give a name, or leave the flag out")
		case !flags.Changed("user") && len(r.Groups) == 0:
			r.Groups = []string{"system:masters"}
		}
		client, err := exposures.New(cluster.kubeconfig, cluster.kubeContext, namespace)
		if err != nil {
			return err
		}
		text, err := gateway.Kubeconfig(cmd.Context(), client, strings.ToLower(strings.TrimSpace(args[0])), r)
		if err == nil {
			_, err = cmd.OutOrStdout().Write(text)
		}
		return err
	}
	return cmd
}
