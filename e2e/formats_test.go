//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/twillnet/twill/internal/frozen"
	"github.com/twillnet/twill/lab"
)

// firstDataDirs has the data directories of a server, with etcd's own files and a snapshot, and of a node.
// Their keys and tokens are for this test alone. Every later twill must run on them, so they are never changed.
const firstDataDirs = "testdata/v1/datadirs.tar.gz"

// packDataDirs is how the fixture was made, and how one for a later format is.
func packDataDirs(t *testing.T) []byte {
	c := newTrio(t)
	c.server.StartServer("--cluster-cidr", podRangeBoth, "--cert-lifetime", "5s", "--apiserver", "192.0.2.1:6443", "--snapshot-interval", "0")
	c.left.StartAgent(c.server, "--node-label", "site=attic")
	c.right.StartAgent(c.server)
	lab.MustReach(t, c.left.AddPod("a"), c.server.AddPod("b"))
	c.server.MustTwill("delete", "node", "right")
	issueToken(c.server, "create", "--ttl", "0", "--description", "for tests only")
	mustApply(t, c.server, "{apiVersion: twill.dev/v1alpha1, kind: ClusterCIDR, metadata: {name: spare}, spec: {ipv4: 10.50.0.0/16, perNodeHostBits: 6, "+
		"nodeSelector: {nodeSelectorTerms: [{matchExpressions: [{key: site, operator: In, values: [cellar]}]}]}}}")
	c.server.MustTwill("snapshot", "save")
	c.left.Daemon().Stop()
	c.server.Daemon().Stop()
	archive := filepath.Join(c.server.Dir, "datadirs.tar.gz")
	c.server.Run("tar", "--create", "--sparse", "--gzip", "--file", archive, "-C", filepath.Dir(c.server.Dir), "server/data", "left/data")
	content, err := os.ReadFile(archive)
	if err != nil {
		t.Fatal(err)
	}
	return content
}

func TestTheFirstDataDirectoriesRun(t *testing.T) {
	t.Parallel()
	if _, err := os.Stat(firstDataDirs); err != nil {
		frozen.File(t, firstDataDirs, packDataDirs(t))
	}
	c := newTrio(t)
	archive, _ := filepath.Abs(firstDataDirs)
	c.server.Run("tar", "--extract", "--file", archive, "-C", filepath.Dir(c.server.Dir))
	token := c.server.Token()
	snapshots := twillJSON[[]listedSnapshot](t, c.server, "snapshot", "list")
	if len(snapshots) != 1 {
		t.Fatalf("the snapshots are %+v", snapshots)
	}
	mustHaveAll := func(server *lab.Host) {
		t.Helper()
		nodes := listNodes(t, server)
		got := fmt.Sprintln(nodes["server"].Blocks, nodes["left"].Blocks, nodes["left"].Labels["site"], nodes["right"].Name == "")
		if want := "[10.42.0.0/24 fd42::/64] [10.42.1.0/24 fd42:0:0:1::/64] attic true\n"; got != want || server.Token() != token {
			t.Errorf("%s has %q and the token %s, want %q and %s", server.Name, got, server.Token(), want, token)
		}
		mustMention(t, server.MustTwill("token", "list"), "for tests only")
		mustMention(t, server.MustTwill("get", "clustercidrs", "spare", "-o", "json"), "10.50.0.0/16", "cellar")
	}

	heir := c.Site("new", lab.Public).Host("heir")
	heir.MustTwill("snapshot", "restore", snapshots[0].Path)
	heir.StartServer("--disable-agent")
	mustHaveAll(heir)
	heir.Daemon().Stop()

	// With no server, the node has its blocks and the API server from its own files. Its certificate ran out long ago.
	c.left.Launch("agent", "--node-label", "site=attic")
	c.left.WaitReady()
	if status := c.left.Status(); fmt.Sprint(status.Addresses) != "[10.42.1.1 fd42:0:0:1::1]" || len(status.Balancer) != 1 || len(status.Balancer[0].Backends) != 1 {
		t.Errorf("the node has %+v", status)
	}
	c.server.StartServer()
	mustHaveAll(c.server)
	awaitLinks(t, c.left, c.server)
	lab.MustReach(t, c.left.AddPod("here"), c.server.AddPod("there"))
}
