package cni

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/skel"

	"github.com/twillnet/twill/internal/flannel"
)

const (
	// runtimeCache is where libcni, and so every runtime, keeps the config that each pod started with.
	runtimeCache    = "/var/lib/cni/results"
	handOverTimeout = 30 * time.Second
	// k3sPlugins are where k3s has them while it runs flannel. Without, it no longer looks there.
	k3sPlugins = "/var/lib/rancher/k3s/data/cni:/var/lib/rancher/k3s/data/current/bin"
)

// handOver passes a DEL on to flannel's plugins, if they started the pod. containerd sends it to the
// network that is in front by then, so the pod's address and hostPorts would never be released.
func handOver(args *skel.CmdArgs, cacheDir string) error {
	path := filepath.Join(cacheDir, flannel.Network+"-"+args.ContainerID+"-"+args.IfName)
	cached, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil {
		err = deleteAsCached(cached, args.Path+":"+k3sPlugins)
	}
	// To fail once shows it in the pod's events. To fail again would keep the pod for ever.
	if err = errors.Join(err, os.Remove(path)); err != nil {
		return fmt.Errorf("flannel's plugins, which started this pod, cannot release it (%w): its address stays taken until flannel's last pod has gone, and any hostPort until a reboot", err)
	}
	return nil
}

// deleteAsCached does what libcni would, which is too large to link into a program that starts for every pod.
func deleteAsCached(cached []byte, searchPath string) error {
	type object = map[string]json.RawMessage
	var attachment struct {
		Config         []byte
		CapabilityArgs object
	}
	var network struct {
		Name, CNIVersion json.RawMessage
		Plugins          []object
	}
	if err := json.Unmarshal(cached, &attachment); err != nil {
		return err
	}
	if err := json.Unmarshal(attachment.Config, &network); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), handOverTimeout)
	defer cancel()
	var errs []error
	for _, conf := range slices.Backward(network.Plugins) {
		var name string
		var capabilities map[string]bool
		if err := json.Unmarshal(conf["type"], &name); err != nil {
			return fmt.Errorf("a plugin has no type: %w", err)
		}
		_ = json.Unmarshal(conf["capabilities"], &capabilities) // most have none
		given := object{}
		for capability, value := range attachment.CapabilityArgs {
			if capabilities[capability] {
				given[capability] = value
			}
		}
		conf["name"], conf["cniVersion"] = network.Name, network.CNIVersion
		conf["runtimeConfig"], _ = json.Marshal(given) // it was JSON
		errs = append(errs, runPlugin(ctx, name, conf, searchPath))
	}
	return errors.Join(errs...)
}

// runPlugin passes on this call's own variables, which name the verb and the pod.
func runPlugin(ctx context.Context, name string, conf map[string]json.RawMessage, searchPath string) error {
	input, err := json.Marshal(conf)
	if err != nil {
		return err
	}
	for _, dir := range filepath.SplitList(searchPath) {
		program, err := exec.LookPath(filepath.Join(dir, filepath.Base(name)))
		if dir == "" || err != nil {
			continue
		}
		cmd := exec.CommandContext(ctx, program)
		cmd.Stdin, cmd.Env, cmd.WaitDelay = bytes.NewReader(input), append(os.Environ(), "CNI_PATH="+searchPath), time.Second
		if output, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w: %.300s", name, err, strings.Join(strings.Fields(string(output)), " "))
		}
		return nil
	}
	return fmt.Errorf("%s is not in %s", name, searchPath)
}
