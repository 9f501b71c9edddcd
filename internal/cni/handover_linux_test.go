package cni

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/skel"
)

// e2e/cluster has the case that works, with containerd and the real plugins.
func TestAPodWhosePluginsHaveGoneCanStillBeDeleted(t *testing.T) {
	dir := t.TempDir()
	plugin := filepath.Join(dir, "lab-flannel")
	network, err := libcni.NetworkConfFromBytes([]byte(`{"name": "cbr0", "cniVersion": "0.3.1", "plugins": [{"type": "lab-flannel"}]}`))
	if err == nil {
		err = os.WriteFile(plugin, []byte("#!/bin/sh\necho '{\"cniVersion\": \"0.3.1\"}'\n"), 0o700)
	}
	if err == nil {
		_, err = libcni.NewCNIConfigWithCacheDir([]string{dir}, dir, nil).AddNetworkList(context.Background(), network, &libcni.RuntimeConf{ContainerID: "old", IfName: "eth0"})
	}
	if err != nil || os.Remove(plugin) != nil {
		t.Fatal(err)
	}
	if err := handOver(&skel.CmdArgs{ContainerID: "other", IfName: "eth0", Path: dir}, dir+"/results"); err != nil {
		t.Errorf("a pod that flannel never had gives %v", err)
	}
	args := &skel.CmdArgs{ContainerID: "old", IfName: "eth0", Path: dir}
	if err := handOver(args, dir+"/results"); err == nil || !strings.Contains(err.Error(), "lab-flannel") {
		t.Errorf("the first DEL gives %v, want the plugin's name", err)
	}
	if err := handOver(args, dir+"/results"); err != nil {
		t.Errorf("the second DEL gives %v", err)
	}
}
