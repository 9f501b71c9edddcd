package cli

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"
	"pgregory.net/rapid"

	"github.com/twillnet/twill/internal/config"
	"github.com/twillnet/twill/internal/hostlocal"
	"github.com/twillnet/twill/internal/kube/manifest"
)

// awkwardTexts mean something to YAML, Helm, Go's templates or the kubelet.
var awkwardTexts = []string{
	`a"b'c\\d`, "a\n---\nkind: Secret\nb", "$(NODE_NAME)", "a$$(X)$", "{{ fail `x` }}", "a: b #c", "a<no value>b",
	"a\t\r\x01\x7f\u0085\u2028\ufffeb", "é世🙂", "a%s%!", "null", "007", "--token=x",
}

// runManifest hides this machine's kubeconfig, and the data directory that execute sets.
func runManifest(t *testing.T, environ []string, args ...string) result {
	return execute(t, append([]string{"TWILL_DATA_DIR=", "TWILL_KUBECONFIG=" + os.DevNull}, environ...), append([]string{"manifest"}, args...)...)
}

// objects holds decoded documents by KIND/NAMESPACE/NAME.
type objects map[string]any

func manifestObjects(t *testing.T, environ []string, args ...string) objects {
	t.Helper()
	r := runManifest(t, environ, args...)
	if r.failure != "" || r.stderr != "" {
		t.Fatalf("%q gave %q, and printed %q", args, r.failure, r.stderr)
	}
	return decodeObjects(t, r.stdout)
}

func decodeObjects(t *testing.T, text string) objects {
	t.Helper()
	all := objects{}
	for decoder := yaml.NewDecoder(strings.NewReader(text)); ; {
		var object any
		if err := decoder.Decode(&object); errors.Is(err, io.EOF) {
			return all
		} else if err != nil {
			t.Fatalf("%v in:\n%s", err, text)
		}
		if object != nil {
			namespace, _ := dig(object, "metadata", "namespace").(string)
			all[dig(object, "kind").(string)+"/"+namespace+"/"+dig(object, "metadata", "name").(string)] = object
		}
	}
}

func dig(value any, keys ...string) any {
	for _, key := range keys {
		fields, _ := value.(map[string]any)
		value = fields[key]
	}
	return value
}

func (o objects) pod(component string) any {
	return dig(o["DaemonSet/twill-system/twill-"+component], "spec", "template", "spec")
}

func (o objects) container(component string) any {
	return dig(o.pod(component), "containers").([]any)[0]
}

func (o objects) args(component string) []string {
	return expandAsKubelet(dig(o.container(component), "args"))
}

var kubeletReference = regexp.MustCompile(`\$\$|\$\(NODE_NAME\)`)

func expandAsKubelet(args any) (expanded []string) {
	for _, arg := range args.([]any) {
		expanded = append(expanded, kubeletReference.ReplaceAllStringFunc(arg.(string), func(found string) string {
			return map[string]string{"$$": "$", "$(NODE_NAME)": "home"}[found]
		}))
	}
	return expanded
}

func writeScratch(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file.yaml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestManifestGivesEachFlagToWhoUsesIt(t *testing.T) {
	file := writeScratch(t, "trust: [10.0.0.0/24, 10.0.1.0/24]\nnode-label: {site: home}\nport-guessing: no\nmtu: 1300\n")
	o := manifestObjects(t, []string{"TWILL_LOG_LEVEL=debug", "TWILL_MTU=1400"}, "--config", file, "--relay", "--port=1", "--port=“8000”",
		"--node-port=8001", "--cert-lifetime=2d", "--server=https://twill.example.com:443")
	for component, want := range map[string]string{
		"server": "server --in-cluster --node-name=home --data-dir=/var/lib/twill/server --cert-lifetime=2d --log-level=debug " +
			"--node-port=8001 --port=8000 --trust=10.0.0.0/24 --trust=10.0.1.0/24",
		"agent": "agent --bootstrap-dir=/var/run/secrets/twill.dev --node-name=home --cni-bin-dir=/opt/cni/bin --cni-conf-dir=/etc/cni/net.d " +
			"--data-dir=/var/lib/twill --log-level=debug --mtu=1400 --node-label=site=home --node-port=8001 --port-guessing=false " +
			"--relay=true --server=https://twill.example.com:443 --wg-socket-dir=/var/run/wireguard",
	} {
		if got := strings.Join(o.args(component), " "); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}

func TestManifestTakesFlagsThatItHasNeverHeardOf(t *testing.T) {
	var flags, server, agent pflag.FlagSet
	server.String("new-for-server", "", "")
	server.String("new-for-node", "", "")
	agent.String("new-for-node", "", "")
	agent.Var(single(new(string), "file", parsePath), "new-file", "")
	agent.String("new-secret", "", "")
	_ = agent.SetAnnotation("new-secret", config.SecretAnnotation, nil)
	passed := passFlagsOn(&flags, &server, &agent)

	_ = flags.Parse([]string{"--new-for-server=a", "--new-for-node=b"})
	toServer, toAgent, err := passed.collect()
	if err != nil || !reflect.DeepEqual(toServer, manifest.Flags{"new-for-server": "a"}) || !reflect.DeepEqual(toAgent, manifest.Flags{"new-for-node": "b"}) {
		t.Errorf("got %v, %v and %v", toServer, toAgent, err)
	}
	for _, name := range []string{"new-secret", "new-file"} {
		_ = flags.Set(name, "x")
		if _, _, err := passed.collect(); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("--%s gave %v", name, err)
		}
	}
}

// A folder that the agent uses and the chart does not mount would be lost with the container.
func TestManifestMountsEveryFolderAtItsOwnPath(t *testing.T) {
	var defaults, chosen, args []string
	agent, _, _ := newRoot(nil).Find([]string{"agent"})
	agent.Flags().AddFlagSet(agent.InheritedFlags())
	agent.Flags().VisitAll(func(flag *pflag.Flag) {
		if flag.Value.Type() == "dir" && manifest.RefusedFlags()[flag.Name] == "" {
			path := "/a b/$(NODE_NAME)/" + flag.Name
			defaults, chosen, args = append(defaults, flag.DefValue), append(chosen, path), append(args, "--"+flag.Name+"='"+path+"/'")
		}
	})
	for _, c := range []struct{ args, want []string }{
		{nil, defaults},
		{args, chosen},
		{[]string{"--cni-bin-dir=/x", "--cni-conf-dir=/x/", "--wg-socket-dir=/x", "--data-dir=/y"}, []string{"/x", "/y"}},
	} {
		o := manifestObjects(t, nil, c.args...)
		mounts, volumes := dig(o.container("agent"), "volumeMounts").([]any), dig(o.pod("agent"), "volumes").([]any)
		var got []string
		for i, volume := range volumes {
			if path, ok := dig(volume, "hostPath", "path").(string); ok && dig(mounts[i], "mountPath") == path && dig(mounts[i], "name") == dig(volume, "name") {
				got = append(got, path)
			}
		}
		if slices.Sort(got); !slices.Equal(got, slices.Sorted(slices.Values(append(c.want, hostlocal.Dir)))) {
			t.Errorf("%q mounts %q, want %q", c.args, got, c.want)
		}
		for _, component := range []string{"agent", "server"} {
			for _, probe := range []string{"startupProbe", "readinessProbe", "livenessProbe"} {
				if command := expandAsKubelet(dig(o.container(component), probe, "exec", "command")); !slices.Contains(o.args(component), command[3]) {
					t.Errorf("the %s's %s looks elsewhere: %q", component, probe, command)
				}
			}
		}
	}
}

func TestManifestLeavesTextAsItIs(t *testing.T) {
	plain := manifestObjects(t, nil)
	rapid.Check(t, func(rt *rapid.T) {
		text := strings.Join(rapid.SliceOfN(rapid.OneOf(rapid.SampledFrom(awkwardTexts), rapid.String()), 1, 4).Draw(rt, "parts"), "")
		arg := "--iface=" + strings.ReplaceAll(text, "\x00", "")
		if o := manifestObjects(t, nil, arg); len(o) != len(plain) || !slices.Contains(o.args("agent"), arg) {
			rt.Fatalf("%q became %q, among %d objects", arg, o.args("agent"), len(o))
		}
	})
}

func TestManifestAddsTheKubeconfigsServer(t *testing.T) {
	file := writeScratch(t, `current-context: a
contexts: [{name: a, context: {cluster: a}}, {name: b, context: {cluster: b}}]
clusters: [{name: a, cluster: {server: "https://203.0.113.7:6443"}}, {name: b, cluster: {server: "https://127.0.0.1:6443"}}]`)
	for context, want := range map[string][]string{"": {"--apiserver=203.0.113.7:6443"}, "b": {}} {
		args := manifestObjects(t, nil, "--kubeconfig", file, "--context", context).args("server")
		if got := slices.DeleteFunc(args, func(arg string) bool { return !strings.HasPrefix(arg, "--apiserver") }); !slices.Equal(got, want) {
			t.Errorf("context %q gave %q", context, got)
		}
	}
}

func TestManifestRefusesMistakesWithTheCure(t *testing.T) {
	for line, cure := range map[string]string{
		"--token " + sampleToken:                                "service account",
		"--token-file /etc/token":                               "service account",
		"--node-name home":                                      "its name from Kubernetes",
		"--node-ip 10.0.0.1":                                    "twill.dev/node-ip=",
		"--disable-agent":                                       "separate pods",
		"--config " + writeScratch(t, "node-name: home"):        "--node-name has no place",
		"--mtu 12":                                              "1280",
		"--relay=maybe":                                         "true or false",
		"--port 443":                                            "reverse proxy",
		"--port 7351":                                           "different ports",
		"--trust 10.0.0.0/24 --vxlan-port 7350":                 "different ports",
		"--balancer-port 7350":                                  "--port and --balancer-port",
		"--balancer-port 7444 --balance-port 7444:9345":         "--balance-port and --balancer-port",
		"--balancer-port 6443 --apiserver localhost":            "--apiserver and --balancer-port",
		"--balance-port 9345":                                   "7444:9345",
		"--port 7444 --balance-port 7444:9345":                  "the server's",
		"--cluster-cidr 10.0.0.0/30":                            "too small",
		"--service-cidr 10.1.0.0/16,10.2.0.0/16":                "one of each",
		"--cluster-cidr 10.0.0.0/8 --service-cidr 10.96.0.0/12": "lie apart",
		"--cni-chain {}":                                        `"type"`,
		"--node-label a=b/c":                                    "not a valid label",
		"--data-dir state":                                      "starting with /",
		"--cni-bin-dir /usr/bin/":                               "another folder",
		"--iface \xff":                                          "UTF-8",
		"--namespace Twill":                                     "lower-case",
		"--image https://example.com/twill":                     "registry.example.com/twill:v1",
		"--image dist/twill-image.tar":                          "registry.example.com/twill:v1",
		"--image-pull-secret a_b":                               "lower-case",
		"--server-selector=":                                    "site=cloud",
		"--server-selector a=(":                                 "site=cloud",
		"--windows=false --windows-kube-proxy":                  "has none",
		"--windows-kube-proxy-arg=--v=2":                        "add --windows-kube-proxy",
		"--windows-cni-bin-dir C:optcnibin":                     "single quotes",
		`--windows-cni-bin-dir C:\a&b`:                          "cmd.exe",
		"--windows-kube-proxy --windows-kube-proxy-arg=%PATH%":  "cmd.exe",
		"--context nowhere":                                     "give --context",
		"--kubeconfig /no/such/file":                            "--kubeconfig",
	} {
		r := runManifest(t, nil, strings.Fields(line)...)
		if !strings.Contains(r.failure, cure) || strings.Contains(r.failure, "template") || r.stdout+r.stderr != "" {
			t.Errorf("%q gave %q, and printed %.80q; want only a line with %q", line, r.failure, r.stdout+r.stderr, cure)
		}
	}
}

func TestRightsFollowAFlagHoweverItIsSpelt(t *testing.T) {
	rules := func(args ...string) any {
		return dig(manifestObjects(t, nil, args...)["ClusterRole//twill-server"], "rules")
	}
	want, got := rules("--fill-pod-cidrs", "--disable-network-policy"), rules("--fill-pod-cidrs=True", "--disable-network-policy=t")
	if want == nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %v\nwant %v", got, want)
	}
}
