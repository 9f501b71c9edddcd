package objects

import (
	"fmt"
	"os"
	"strings"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// LoadAsKubectl returns what kubectl would use with these flags, also in a pod, and the namespace there.
func LoadAsKubectl(kubeconfig, context string) (_ *rest.Config, namespace string, _ error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath, rules.MigrationRules = kubeconfig, nil // those write files
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: context})
	config, err := loader.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		err = os.ErrNotExist
	}
	if err != nil {
		return nil, "", fmt.Errorf("cannot read the kubeconfig (%s): name one with --kubeconfig and --context", WithoutSecrets(err))
	}
	namespace, _, _ = loader.Namespace() // it has loaded already
	return config, namespace, nil
}

// WithoutSecrets is for an error from reading a kubeconfig. For a name that occurs twice,
// client-go goes on to print every user's credentials.
func WithoutSecrets(err error) string {
	cause, _, _ := strings.Cut(err.Error(), " in list: ")
	return cause
}
