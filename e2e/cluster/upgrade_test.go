//go:build linux

package cluster

import (
	"flag"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/twillnet/twill/build/oci"
	"github.com/twillnet/twill/lab"
	"github.com/twillnet/twill/lab/kube"
)

var previousBuild = flag.String("previous", "", "a folder with twill and twill-cni of an earlier revision, for the test of two builds")

// Its last steps need no second build, but replace every pod once more, which "make test" has no time for.
func TestTwoBuildsInACluster(t *testing.T) {
	if *previousBuild == "" {
		t.Skip("it needs a second build: run 'make test-upgrade'")
	}
	s := newStory(t)
	control := s.lab.Site("cloud", lab.Public).Host("control")
	home, office := s.lab.Site("house", lab.Restricted).Host("home"), s.lab.Site("tower", lab.Symmetric).Host("office")
	s.cluster = kube.Start(control, kube.Options{PodCIDRs: prefixes("10.244.0.0/16"), AllocateNodeCIDRs: true})
	s.addServerNode(control)
	s.addNode(home)
	s.addNode(office)

	const currentImage = "localhost/twill:current"
	archive := filepath.Join(control.Dir, "previous.tar")
	s.must(oci.WriteArchive(archive, oci.Contents{BinDir: *previousBuild}))
	for _, h := range s.nodes {
		s.cluster.Node(h).TagImage(oci.LocalName, currentImage)
		s.cluster.Node(h).ImportImages(archive)
	}
	old, current := filepath.Join(*previousBuild, "twill"), s.lab.Binary("twill")
	s.rollOut(old, oci.LocalName)
	s.cluster.WaitReady()
	s.runPods(s.nodes...)
	s.checkPodTraffic()

	for _, move := range []struct{ name, program, image string }{
		{"upgrade", current, currentImage}, {"roll back", old, oci.LocalName}, {"upgrade again", current, currentImage},
	} {
		s.step(move.name, func() {
			s.underStreams(func() { s.rollOut(move.program, move.image) })
			s.checkPodTraffic()
		})
	}
	s.step("a new CA", s.checkNewCA)
	s.step("a stolen node", func() { s.checkStolenNode(office, home) })
}

// rollOut applies one build's own manifest, and waits until every node reports that build.
func (s *story) rollOut(program, image string) {
	s.Helper()
	admin := s.cluster.Host
	s.cluster.Apply(admin.Run(program, "manifest", "--kubeconfig", s.cluster.Kubeconfig, "--engine", lab.Engine(), "--image", image))
	s.awaitRollout()
	version := strings.TrimPrefix(strings.TrimSpace(admin.Run(program, "version")), "twill ")
	s.eventually(func() error {
		got := strings.Fields(s.cluster.Kubectl("get", "twillnodes", "-o", "jsonpath={.items[?(@.status.ready==true)].status.version}"))
		if !slices.Equal(got, slices.Repeat([]string{version}, len(s.nodes))) {
			return fmt.Errorf("the nodes that are ready run %q, want %s", got, version)
		}
		return nil
	})
}

func (s *story) awaitRollout() {
	s.Helper()
	s.cluster.Kubectl("rollout", "status", "daemonset", "-n", namespace, "--timeout", kube.Patience.String())
}

// checkNewCA follows docs/security.md.
func (s *story) checkNewCA() {
	pin := func() string {
		directory := s.cluster.Kubectl("get", "configmap", "twill-servers", "-n", namespace, "-o", `jsonpath={.data.servers\.json}`)
		_, rest, _ := strings.Cut(directory, `"pin":"`)
		return rest[:64]
	}
	leaked := pin()
	s.underStreams(func() {
		s.cluster.Kubectl("-n", namespace, "delete", "secret", "twill.cluster.ca")
		s.cluster.Kubectl("-n", namespace, "delete", "secret", "-l", "twill.dev/kind=token")
		s.cluster.Kubectl("-n", namespace, "delete", "pod", "-l", "app.kubernetes.io/component=server")
		s.eventually(func() error {
			if pin() == leaked {
				return fmt.Errorf("the servers still publish the CA %s", leaked)
			}
			return nil
		})
		s.cluster.Kubectl("-n", namespace, "rollout", "restart", "daemonset", "twill-agent")
		s.awaitRollout()
		for _, h := range s.nodes {
			s.awaitStatus(h, sessions(1))
			s.must(mentions(h.Run("grep", "-o", `"pin":"[^"]*"`, filepath.Join(h.DataDir, "agent", "identity.json")), pin()))
		}
	})
	s.checkPodTraffic()
}

// checkStolenNode follows docs/security.md. The thief has the kubelet's credentials.
func (s *story) checkStolenNode(h, peer *lab.Host) {
	s.cluster.Apply(fmt.Sprintf(`apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: stolen}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [nodes]}]
  validations: [{expression: "object.metadata.name != '%s'"}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: stolen}
spec: {policyName: stolen, validationActions: [Deny]}
`, h.Name))
	node := h.WriteFile("node.yaml", "{apiVersion: v1, kind: Node, metadata: {name: "+h.Name+"}}")
	register := func(flags ...string) error {
		result := s.cluster.TryKubectl(append([]string{"create", "-f", node, "--validate=false", "--kubeconfig", s.cluster.Node(h).Kubeconfig}, flags...)...)
		return mentions(result.Stderr, "ValidatingAdmissionPolicy 'stolen'")
	}
	s.eventually(func() error { return register("--dry-run=server") })
	s.deleteNode(h, peer)
	s.must(register())
	lab.MustNotReach(s, s.pods[h], s.pods[peer])
}
