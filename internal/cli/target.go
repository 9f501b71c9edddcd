package cli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/kube/inquiries"
	"github.com/twillnet/twill/internal/model"
)

// target is the node that a command is about, and the way to it: this machine's control socket, or Kubernetes.
type target struct {
	*globals
	clusterFlags
	command *cobra.Command
	// node is empty for this one.
	node model.NodeName
}

func addTargetFlags(cmd *cobra.Command, g *globals) *target {
	t := &target{globals: g, command: cmd}
	flags := cmd.Flags()
	flags.Var(single(&t.node, "name", model.ParseNodeName), "node", "the node to ask in place of this one; it works on a server, or through Kubernetes")
	addClusterFlags(flags, &t.clusterFlags, "ask through this cluster (default: as kubectl does, unless twill is on this machine)")
	return t
}

// isHere says that the question is for the twill on this machine, about itself.
func (t *target) isHere() bool { return t.node == "" && !t.usesKubernetes(false) }

// signsOfNode show, also from a variable or a file, that this machine is meant to be a node.
var signsOfNode = []string{"data-dir", "kubeconfig", "server", "token", "token-file", "node-name"}

// usesKubernetes chooses the way. A node must be able to speak for itself while Kubernetes is down, so there
// only the command line counts: a variable or a file that names a kubeconfig is meant for the server.
func (t *target) usesKubernetes(aboutOthers bool) bool {
	switch {
	case onLaptop(t.command), t.typed["kubeconfig"], t.typed["context"]:
		return true
	case aboutOthers && hasServer(t.dataDir), !aboutOthers && hasState(t.dataDir):
		return false
	case !aboutOthers && slices.ContainsFunc(signsOfNode, t.command.Flags().Changed):
		return false // a node on which twill has never started
	}
	return t.kubeconfig != "" || inquiries.HasKubeconfig()
}

// hasState takes a folder that this user may not read for twill's.
func hasState(dataDir string) bool {
	entries, err := os.ReadDir(dataDir)
	return len(entries) > 0 || errors.Is(err, fs.ErrPermission)
}

// hasServer reports whether there is one on a host, or in this very pod, that this user may ask.
func hasServer(dataDir string) bool {
	entries, _ := os.ReadDir(dataDir) // what cannot be read cannot be asked
	return slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return strings.HasPrefix(e.Name(), "server") })
}

func (t *target) kubernetes() (*inquiries.Client, error) {
	return inquiries.AsKubectl(t.kubeconfig, t.kubeContext)
}

// ask returns an answer that has the field for the topic. Through Kubernetes, its errors include those of package inquiries.
func (t *target) ask(ctx context.Context, q admin.Question) (answer admin.Answer, err error) {
	q.Node = t.node
	if t.usesKubernetes(q.Node != "" || q.Topic == admin.AboutCluster) {
		answer, err = t.askKubernetes(ctx, q)
	} else {
		answer, err = t.client().Ask(ctx, q)
	}
	complete := map[admin.Topic]bool{
		admin.AboutStatus: answer.Status != nil, admin.AboutPing: answer.Ping != nil, admin.AboutHealth: answer.Report != nil, admin.AboutCluster: answer.Report != nil,
	}
	if err == nil && !complete[q.Topic] {
		err = errors.New("the server's answer is empty: use the same version of twill as it does")
	}
	return answer, err
}

func (t *target) askKubernetes(ctx context.Context, q admin.Question) (admin.Answer, error) {
	client, err := t.kubernetes()
	if err != nil {
		return admin.Answer{}, err
	}
	if q.Node != "" || q.Topic == admin.AboutCluster {
		return client.Ask(ctx, q)
	}
	nodes, err := client.Nodes(ctx)
	switch {
	case err != nil:
		return admin.Answer{}, err
	case len(nodes) == 0:
		return admin.Answer{}, fmt.Errorf("name a node with --node, though none has joined yet: '%s doctor' says why", t.command.Root().DisplayName())
	}
	return admin.Answer{}, fmt.Errorf("name a node with --node: the cluster has %s", diagnose.NameSome(nodes))
}

func (t *target) status(ctx context.Context) (admin.Status, error) {
	if t.isHere() {
		return t.client().Status(ctx)
	}
	answer, err := t.ask(ctx, admin.Question{Topic: admin.AboutStatus})
	if err != nil {
		return admin.Status{}, err
	}
	return *answer.Status, nil
}

func (t *target) ping(ctx context.Context, peer model.NodeName) (admin.PingResult, error) {
	if t.isHere() {
		return t.client().Ping(ctx, peer)
	}
	answer, err := t.ask(ctx, admin.Question{Topic: admin.AboutPing, Peer: peer})
	if err != nil {
		return admin.PingResult{}, err
	}
	return *answer.Ping, nil
}
