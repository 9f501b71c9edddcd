package server

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twillnet/twill/internal/kube/kubeapi"
	"github.com/twillnet/twill/internal/kube/kubetest"
	"github.com/twillnet/twill/internal/kube/manifest"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/registry"
	"github.com/twillnet/twill/internal/relay"
	"github.com/twillnet/twill/internal/wire"
)

const namespace = "twill-system"

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// background runs work until the test ends, or stop is called.
func background(t *testing.T, work func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { work(ctx) })
	stop = func() { cancel(); running.Wait() }
	t.Cleanup(stop)
	return stop
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// cluster has servers that listen nowhere, with the manifest's rights.
type cluster struct {
	*kubetest.Server
	writes atomic.Int64
	// fills gives the servers --fill-pod-cidrs.
	fills bool
}

func (c *cluster) open(t *testing.T, name model.NodeName) *follower {
	s := &Server{name: name, config: Config{InCluster: true, OwnNode: name, PodRanges: prefixes("10.201.0.0/16")}, log: slog.New(slog.DiscardHandler), hub: newHub()}
	s.config.FillPodCIDRs = c.fills
	s.keys = wire.NewKeyring(1, wire.NewPrivateKey())
	s.relay, s.follower = relay.New(nil, s.keys, nil), newFollower(s)
	s.allotter, s.hub.changed = newAllotter(s), s.follower.nudge
	config := c.ConfigFor(c.Token(t, namespace, "twill-server"))
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(r *http.Request) (*http.Response, error) {
			if r.Method != http.MethodGet {
				c.writes.Add(1)
			}
			return next.RoundTrip(r)
		})
	})
	s.follower.client.Store(must(kubeapi.New(config, namespace)))
	if err := s.openInCluster(t.Context()); err != nil {
		t.Fatal(err)
	}
	background(t, func(ctx context.Context) { _ = s.registry.Run(ctx) })
	return s.follower
}

// follow returns once f has read the Nodes.
func follow(t *testing.T, f *follower) (stop func()) {
	stop = background(t, func(ctx context.Context) { f.follow(ctx, f.client.Load(), func() bool { return true }) })
	eventually(t, "the Nodes are read", func() bool { _, known := f.nodes(); return known })
	return stop
}

func (c *cluster) addNode(t *testing.T, name, podCIDR, internal string) {
	c.Apply(t, fmt.Sprintf("---\n{apiVersion: v1, kind: Node, metadata: {name: %s}, spec: {podCIDRs: [%s]}}", name, podCIDR))
	if internal != "" {
		c.Kubectl(t, "patch", "node", name, "--subresource=status", "-p", `{"status": {"addresses": [{"type": "InternalIP", "address": "`+internal+`"}]}}`)
	}
}

func join(t *testing.T, f *follower, name model.NodeName) registry.Node {
	t.Helper()
	n := machine(name)
	eventually(t, "it has joined", func() bool {
		_, err := f.admitInCluster(t.Context(), n, nil)
		return err == nil
	})
	return n
}

func TestOnRealAPIServer(t *testing.T) {
	c := &cluster{Server: kubetest.Start(t)}
	c.InstallCRDs(t)
	c.Apply(t, must(manifest.Render(manifest.Settings{})))
	t.Run("a member follows its Node", c.checkLife)
	t.Run("a server with a session is first to answer", c.checkInquiry)
	t.Run("the doctor names a Node that has not joined", c.checkStranger)
	t.Run("a lagging server undoes nothing", c.checkLag)
	t.Run("podCIDRs draw no traffic", c.checkPodCIDRs)
	t.Run("flannel keeps its nodes without the flag", c.checkFlannel)
	t.Run("a host defines its resources", c.checkDefinitions)
}

func (c *cluster) checkLife(t *testing.T) {
	c.addNode(t, "home", "10.201.0.0/24", "192.168.1.10")
	a, b := c.open(t, "a"), c.open(t, "b")
	follow(t, a)
	follow(t, b)
	old := join(t, a, "home")
	home := join(t, a, "home")
	if _, err := a.registry.Member(old.IdentityKey); err == nil {
		t.Error("a reinstalled machine's old key still counts")
	}
	w, _, _ := a.hub.watch(home.ID(), func(error) {}, nil)
	a.hub.setReport(w, model.Report{Ready: true, Direct: 3})
	eventually(t, "it is reported on", func() bool {
		return c.Kubectl(t, "get", "twillnodes", "-o", "jsonpath={.items[*].status['server','blocks','carried','direct']}") == `a ["10.201.0.0/24"] ["192.168.1.10"] 3` &&
			c.Kubectl(t, "get", "node", "home", "-o", "jsonpath={.status.conditions[*]['type','status']}") == "NetworkUnavailable False"
	})
	eventually(t, "the writes stop", func() bool {
		before := c.writes.Load()
		time.Sleep(passInterval + writeInterval)
		return c.writes.Load() == before
	})

	c.Kubectl(t, "delete", "node", "home")
	eventually(t, "it has gone", func() bool {
		return len(a.registry.Nodes())+len(b.registry.Nodes()) == 0 && c.Kubectl(t, "get", "twillnodes", "-o", "name") == ""
	})
	if _, err := b.admitInCluster(t.Context(), home, nil); !strings.Contains(fmt.Sprint(err), "there is no Node") {
		t.Errorf("got %v", err)
	}
}

// After an outage, one server's mirror can be a minute behind another's.
func (c *cluster) checkLag(t *testing.T) {
	c.addNode(t, "known", "10.201.1.0/24", "")
	a, late := c.open(t, "a"), c.open(t, "late")
	follow(t, late)()
	stop := follow(t, a)
	join(t, a, "known")
	c.Kubectl(t, "annotate", "node", "known", "twill.dev/mtu=1300")
	c.addNode(t, "new", "10.201.2.0/24", "")
	join(t, a, "new")
	eventually(t, "the records have arrived", func() bool {
		known, _ := late.registry.Named("known")
		return len(late.registry.Nodes()) == 2 && len(known.Kube.Settings) == 1
	})

	stop()
	client, writes := late.client.Load(), c.writes.Load()
	if err := late.pass(t.Context(), client, client.MirrorStatuses(nil, nil), nil); err != nil || c.writes.Load() != writes {
		t.Errorf("it made %d writes: %v", c.writes.Load()-writes, err)
	}
}

// A kubelet may register its Node with any podCIDRs.
func (c *cluster) checkPodCIDRs(t *testing.T) {
	c.addNode(t, "victim", "10.201.3.0/24", "172.16.1.5")
	c.Apply(t, `---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: kubernetes, namespace: default}, addressType: IPv4, endpoints: [{addresses: [172.16.2.5]}], ports: [{port: 8443}]}`)
	a := c.open(t, "a")
	if err := a.registry.SetServer(t.Context(), registry.Server{Server: model.Server{Name: "a", Hosts: []string{"example.com", "172.16.3.5"}}}); err != nil {
		t.Fatal(err)
	}
	follow(t, a)
	join(t, a, "victim")
	other := c.open(t, "b")
	eventually(t, "a server that has not asked knows the API server", func() bool { return fmt.Sprint(other.ranges().API.Servers) == "[172.16.2.5:8443]" })
	for i, test := range []struct{ podCIDR, want string }{
		{"172.16.1.0/24", "the Node victim"},
		{"172.16.2.0/24", "an API server"},
		{"172.16.3.0/24", "the server a"},
		{"172.16.4.0/24", "in no pod range"},
	} {
		name := fmt.Sprint("n", i)
		c.addNode(t, name, test.podCIDR, "")
		if _, err := a.admitInCluster(t.Context(), machine(model.NodeName(name)), nil); !strings.Contains(fmt.Sprint(err), test.want) {
			t.Errorf("%s: got %v, want %q", test.podCIDR, err, test.want)
		}
	}
}

func (c *cluster) checkDefinitions(t *testing.T) {
	f := c.open(t, "a")
	f.config.InCluster = false
	c.Kubectl(t, "delete", "crd", "twillnodes.twill.dev")
	follow(t, f) // its first attempt is refused
	c.Kubectl(t, "create", "clusterrolebinding", "host", "--clusterrole=cluster-admin", "--serviceaccount="+namespace+":twill-server")
	eventually(t, "it has tried again", func() bool { return c.Kubectl(t, "get", "crd", "twillnodes.twill.dev", "--ignore-not-found") != "" })
}
