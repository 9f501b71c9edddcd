package kubeapi

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twillnet/twill/internal/kube/kubetest"
	"github.com/twillnet/twill/internal/kube/manifest"
	"github.com/twillnet/twill/internal/model"
)

const namespace = "twill-system"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !done(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// The client has the manifest's rights, and no others.
func TestOnRealAPIServer(t *testing.T) {
	api := kubetest.Start(t, "--disable-admission-plugins=ServiceAccount")
	t.Run("not installed", func(t *testing.T) { checkNotInstalled(t, api) })
	api.InstallCRDs(t)
	api.Apply(t, must(manifest.Render(manifest.Settings{})))
	c := must(New(api.ConfigFor(api.Token(t, namespace, "twill-server")), namespace))
	api.Apply(t, `---
{apiVersion: v1, kind: Node, metadata: {name: home}, spec: {podCIDRs: ["fd44::/64", 10.244.0.0/24]}}
---
{apiVersion: v1, kind: Node, metadata: {name: cloud, labels: {node-role.kubernetes.io/control-plane: ""}}}`)
	t.Run("identify", func(t *testing.T) { checkIdentify(t, api, c) })
	t.Run("inquiries", func(t *testing.T) { checkInquiries(t, api, c) })
	t.Run("ranges", func(t *testing.T) { checkRanges(t, api, c) })
	t.Run("mirrors", func(t *testing.T) { checkMirrors(t, api, c) })
	t.Run("publish", func(t *testing.T) { checkPublish(t, api, c) })
}

func checkPublish(t *testing.T, api *kubetest.Server, c *Client) {
	api.Apply(t, "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: "+DirectoryName+", namespace: "+namespace+"}, data: {later: kept, file: old}}")
	err := c.Publish(t.Context(), "file", "new")
	if got := api.Kubectl(t, "get", "configmap", DirectoryName, "-n", namespace, "-o", "jsonpath={.data.file} {.data.later}"); err != nil || got != "new kept" {
		t.Errorf("the ConfigMap has %q: %v", got, err)
	}
}

func checkIdentify(t *testing.T, api *kubetest.Server, c *Client) {
	pod := func(namespace, name, account string) {
		api.Apply(t, fmt.Sprintf(`---
{apiVersion: v1, kind: Pod, metadata: {name: %s, namespace: %s}, spec: {nodeName: home, serviceAccountName: %s, containers: [{name: a, image: a}]}}`, name, namespace, account))
	}
	api.Apply(t, "---\n{apiVersion: v1, kind: ServiceAccount, metadata: {name: twill-agent, namespace: default}}")
	pod(namespace, "agent", agentAccount)
	pod(namespace, "gone", agentAccount)
	pod(namespace, "server", "twill-server")
	pod("default", "agent", agentAccount)
	bound := func(namespace, account, audience, kind, name string) string {
		return api.Token(t, namespace, account, "--audience", audience, "--bound-object-kind", kind, "--bound-object-name", name)
	}
	if name, err := c.Identify(t.Context(), bound(namespace, agentAccount, audience, "Pod", "agent")); name != "home" || err != nil {
		t.Errorf("got %q, %v", name, err)
	}
	wrong := map[string]string{
		"no token":          "nonsense",
		"another audience":  bound(namespace, agentAccount, "https://kubernetes.default.svc", "Pod", "agent"),
		"another account":   bound(namespace, "twill-server", audience, "Pod", "server"),
		"another namespace": bound("default", agentAccount, audience, "Pod", "agent"),
		"no pod":            bound(namespace, agentAccount, audience, "Node", "home"),
		"a deleted pod":     bound(namespace, agentAccount, audience, "Pod", "gone"),
	}
	api.Kubectl(t, "delete", "pod", "gone", "-n", namespace, "--force")
	for what, token := range wrong {
		if name, err := c.Identify(t.Context(), token); !errors.Is(err, ErrNotAnAgent) {
			t.Errorf("%s: got %q, %v", what, name, err)
		}
	}
}

// Each step adds a source, which counts for more than those before it or not at all.
func checkRanges(t *testing.T, api *kubetest.Server, c *Client) {
	manager := func(name, node, label, words string) string {
		return fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: %s, namespace: kube-system, labels: {%s: kube-controller-manager}},
spec: {nodeName: %s, containers: [{name: a, image: a, %s}]}}`, name, label, node, words)
	}
	for _, step := range []struct{ what, object, want string }{
		{"a worker's flags", `{apiVersion: v1, kind: Node, metadata: {name: worker, annotations: {k3s.io/node-args: '["server","--cluster-cidr","10.9.0.0/16"]'}}}`, "[]"},
		{"a worker's static pod", manager("worker", "worker", "component", "command: [m, --cluster-cidr=10.9.0.0/16]"), "[]"},
		{"k0s", `{apiVersion: v1, kind: ConfigMap, metadata: {name: kube-proxy, namespace: kube-system}, data: {config.conf: 'clusterCIDR: 10.1.0.0/16'}}`, "[10.1.0.0/16]"},
		{"k3s", `{apiVersion: v1, kind: Node, metadata: {name: k3s, labels: {node-role.kubernetes.io/control-plane: "true"},
annotations: {k3s.io/node-args: '["server","--cluster-cidr","fd02::/56,10.2.0.0/16"]'}}}`, "[10.2.0.0/16 fd02::/56]"},
		{"kubeadm", `{apiVersion: v1, kind: ConfigMap, metadata: {name: kubeadm-config, namespace: kube-system},
data: {ClusterConfiguration: 'networking: {podSubnet: 10.3.0.0/16}'}}`, "[10.3.0.0/16]"},
		{"Talos", manager("talos", "cloud", "k8s-app", "command: [m, --cluster-cidr=10.4.0.0/16]"), "[10.4.0.0/16]"},
		{"RKE2", manager("rke2", "cloud", "component", "command: [m], args: [--cluster-cidr=10.5.0.0/16, --service-cluster-ip-range=10.6.0.0/16]"), "[10.5.0.0/16]"},
	} {
		api.Apply(t, "---\n"+step.object)
		r := must(c.Ranges(t.Context()))
		if got, want := fmt.Sprint(r.Pods.Prefixes, r.Services.Prefixes, r.PodCIDRs), step.want+" [10.43.0.0/16] [10.244.0.0/24 fd44::/64]"; got != want {
			t.Errorf("%s: got %s, want %s", step.what, got, want)
		}
	}
	for rights, want := range []string{"[10.6.0.0/16]", "[10.43.0.1/32]"} {
		if rights == 0 { // as before Kubernetes 1.33
			api.Apply(t, strings.ReplaceAll(must(manifest.Render(manifest.Settings{})), "servicecidrs", "nothing"))
		} else {
			api.Kubectl(t, "delete", "pod", "rke2", "-n", "kube-system", "--force")
		}
		eventually(t, "the Service range is "+want, func() bool { return fmt.Sprint(must(c.Ranges(t.Context())).Services.Prefixes) == want })
	}
}

func checkMirrors(t *testing.T, api *kubetest.Server, c *Client) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	nodes, statuses := c.MirrorNodes(func() {}, func(error) {}), c.MirrorStatuses(func() {}, func(error) {})
	if _, known := nodes.All(); known {
		t.Error("a mirror that has read nothing says that there are no Nodes")
	}
	running.Go(func() { nodes.Run(ctx) })
	running.Go(func() { statuses.Run(ctx) })
	has := func(name model.NodeName) bool { all, _ := nodes.All(); return all[name].UID != "" }
	eventually(t, "the Nodes are read", func() bool { return has("cloud") })

	api.Stop()
	if _, found, err := c.Node(ctx, "cloud"); found || err == nil || !has("cloud") {
		t.Errorf("an outage looks like a deletion: %v", err)
	}
	if _, err := c.Identify(ctx, "any"); err == nil || errors.Is(err, ErrNotAnAgent) {
		t.Errorf("an outage looks like a refusal: %v", err)
	}
	api.Restart(t)

	api.Kubectl(t, "delete", "node", "cloud")
	api.Kubectl(t, "annotate", "node", "home", "twill.dev/mtu=1300", "other.dev/a=b", "twill.dev/iface="+strings.Repeat("a", maxSettingLen+1))
	home, _, err := c.Node(ctx, "home")
	status := NodeStatus{Server: "cloud", Ready: true, NAT: model.NATHard, Endpoint: netip.MustParseAddrPort("[2001:db8::1]:7351"), Blocks: home.PodCIDRs, Direct: 2, Problems: []string{"a"}}
	home.Settings, home.Network = model.Settings{"mtu": "1300", "iface (too long)": ""}, Condition{Unavailable: true, Reason: "Twill", Message: "why"}
	if err := errors.Join(err, c.SetStatus(ctx, home, status), c.SetNetwork(ctx, home, home.Network), c.Tell(ctx, home, Event{Reason: "Joined", Message: strings.Repeat("€", 1000)})); err != nil {
		t.Fatal(err)
	}
	eventually(t, "the mirrors have caught up", func() bool {
		allNodes, _ := nodes.All()
		allStatuses, _ := statuses.All()
		return !has("cloud") && reflect.DeepEqual(allNodes["home"], home) && reflect.DeepEqual(allStatuses["home"], status)
	})
}
