package cli

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/twillnet/twill/internal/config"
	"github.com/twillnet/twill/internal/kube/kubeapi"
)

// This file lets a Node's annotations override its agent's flags.

// annotatable leaves out the flags that name files or programs, as whoever can annotate
// a Node need not be root on it.
var annotatable = []string{
	"engine", "exclude-cidr", "exclude-iface", "iface", "iface-can-reach", "iface-regex", "log-level", "mtu",
	"node-external-ip", "node-ip", "node-port", "port-guessing", "port-mapping", "public-ip", "relay",
}

// override sets the flags that the Node's annotations name, and says which it could not.
func (n *nodeFlags) override() error {
	var failures []string
	for _, key := range slices.Sorted(maps.Keys(n.agent.Settings)) {
		before, name := *n, strings.ToLower(key)
		err := fmt.Errorf("no annotation sets that: there are %s", strings.Join(annotatable, ", "))
		if slices.Contains(annotatable, name) {
			err = config.Override(n.flags, name, n.agent.Settings[key])
		}
		if err == nil && n.agent.Port == n.serverPort {
			err = errors.New("that is the server's port: choose another")
		}
		if err != nil {
			*n = before
			failures = append(failures, fmt.Sprintf("%s%s: %v", kubeapi.SettingPrefix, key, err))
		}
	}
	if len(failures) == 0 {
		return nil
	}
	return errors.New(strings.Join(failures, "; "))
}
