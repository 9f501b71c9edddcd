package kubeconfig

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"k8s.io/client-go/tools/clientcmd"
	clientapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/twillnet/twill/internal/kube/objects"
)

// Credentials are a cluster's CA and a user of it, with no address and no paths of certificates.
type Credentials struct {
	ca   []byte
	user *clientapi.AuthInfo
}

// FromCertificate takes PEM.
func FromCertificate(ca, cert, key []byte) Credentials {
	return Credentials{ca, &clientapi.AuthInfo{ClientCertificateData: cert, ClientKeyData: key}}
}

// FromFile takes those of a file's current context.
func FromFile(path string) (Credentials, error) {
	config, err := (&clientcmd.ClientConfigLoadingRules{ExplicitPath: path}).Load()
	if err = narrow(config, err); err == nil {
		err = clientapi.FlattenConfig(config)
	}
	if errors.Is(err, os.ErrNotExist) {
		return Credentials{}, fmt.Errorf("%w: give --from a kubeconfig of the tenant's cluster, with the files that it names", err)
	} else if err != nil {
		return Credentials{}, fmt.Errorf("%s: %w", path, err)
	}
	return current(config)
}

// FromTenant is FromFile for a kubeconfig that someone else wrote. It refuses one that would run a
// program or read a file on this machine.
func FromTenant(text []byte) (Credentials, error) {
	config, err := clientcmd.Load(text)
	if err = narrow(config, err); err != nil {
		return Credentials{}, err
	}
	c, err := current(config)
	if u := c.user; err == nil && (u.Exec != nil || u.AuthProvider != nil || u.ClientCertificate+u.ClientKey+u.TokenFile != "") {
		return Credentials{}, errors.New("its user names a program or a file on this machine: if you trust it, save it and use --from")
	}
	return c, err
}

// narrow leaves a config that was read with only its current context.
func narrow(config *clientapi.Config, err error) error {
	if errors.Is(err, os.ErrNotExist) {
		return err
	} else if err != nil {
		return fmt.Errorf("it is not a kubeconfig (%s): give one of the tenant's cluster", objects.WithoutSecrets(err))
	}
	if len(config.Contexts) == 0 {
		return errors.New("it is empty, or has no context: give a kubeconfig that kubectl can use")
	}
	if config.CurrentContext == "" && len(config.Contexts) == 1 {
		config.CurrentContext = slices.Collect(maps.Keys(config.Contexts))[0]
	}
	if err := clientapi.MinifyConfig(config); err != nil {
		return fmt.Errorf("%w: choose a whole context with 'kubectl config use-context'", err)
	}
	return nil
}

func current(config *clientapi.Config) (Credentials, error) {
	context := config.Contexts[config.CurrentContext]
	cluster, user := config.Clusters[context.Cluster], config.AuthInfos[context.AuthInfo]
	if cluster == nil || user == nil || len(cluster.CertificateAuthorityData) == 0 {
		return Credentials{}, errors.New("the kubeconfig lacks a user or its cluster's CA: give one that has both")
	}
	return Credentials{cluster.CertificateAuthorityData, user}, nil
}
