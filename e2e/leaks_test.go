//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/twillnet/twill/lab"
)

// This file follows docs/security.md, step by step.

func TestLeakedTokensAreShutOut(t *testing.T) {
	t.Parallel()
	c := newTrio(t)
	c.server.StartServer()
	leaked, leakedForServers := c.server.Token(), c.server.ServerToken()
	c.left.StartAgent(c.server)
	c.right.StartAgent(c.server) // the stranger
	stream := lab.StartStream(c.server.AddPod("a"), c.left.AddPod("b"))

	issueToken(c.server, "rotate")
	issueToken(c.server, "rotate", "--role", "server")
	id, _ := splitToken(leaked)
	if listed := listNodes(t, c.server)["right"]; listed.Token != id {
		t.Errorf("%+v is not shown with the token %s", listed, id)
	}
	if result := c.server.Twill("delete", "node", "right"); result.Err != nil || result.Stderr != "" {
		t.Errorf("deleting the stranger gave %+v", result)
	}
	c.right.Daemon().Wait()
	if err := os.RemoveAll(filepath.Join(c.right.DataDir, "agent")); err != nil {
		t.Fatal(err)
	}
	for _, args := range [][]string{
		joinArgs(c.right, c.server, leaked), joinArgs(c.right, c.server, leakedForServers),
		{"server", "--server", c.server.URLFor(c.right), "--token", leakedForServers},
	} {
		daemon := c.right.Launch(args...)
		mustBeOneLine(t, daemon.Wait(), lab.Tail(daemon.Log(), 1)+"\n", "revoked or rotated")
	}
	mustSurvive(t, stream)
}

func mustSurvive(t *testing.T, stream *lab.Stream) {
	t.Helper()
	stats, err := stream.Stop()
	if err != nil {
		t.Errorf("a stream broke: %v", err)
	}
	t.Logf("a stream stalled for at most %v", stats.LongestStall)
}

func TestReplacingTheCAKeepsNodesAndPods(t *testing.T) {
	t.Parallel()
	c := newTrio(t)
	second, dark := c.Site("other", lab.Public).Host("second"), c.Site("dark", lab.NoUDP).Host("dark")
	c.start()
	second.StartFurtherServer(c.server)
	dark.StartAgent(c.server)
	c.settleOn("direct")
	relayed := dark.AddPod("relayed")
	mustMention(t, c.server.Daemon().Log(), "server joins as a learner")
	oldToken, extra, before := c.server.Token(), issueToken(c.server, "create"), listNodes(t, c.server)

	// An earlier restore has left the nodes with certificates of a later epoch than a new CA's.
	file := filepath.Join(c.server.Dir, "backup")
	restore := func(flags ...string) string {
		c.server.MustTwill("snapshot", "save", file)
		c.server.Daemon().Stop()
		second.Daemon().Stop()
		printed := c.server.MustTwill(append([]string{"snapshot", "restore", file}, flags...)...)
		c.server.Restart()
		return printed
	}
	restore()
	lab.Eventually(t, lab.Patience, func() error { return logHas(c.left, "restored from a snapshot") })
	lab.MustReach(t, c.a, relayed)
	streams := []*lab.Stream{lab.StartStream(c.a, c.b), lab.StartStream(c.a, relayed)}
	_, pin, _ := strings.Cut(strings.TrimSpace(restore("--new-ca")), "twill trust-ca ")
	if token := c.server.Token(); !strings.HasPrefix(token, "TW1"+pin+"::") || strings.Contains(oldToken, pin) {
		t.Fatalf("the pin is %q, and the token has gone from %s to %s", pin, oldToken, token)
	}
	for _, token := range []string{oldToken, extra} {
		if listed, stays := findToken(t, c.server, token); stays {
			t.Errorf("an old token stays: %+v", listed)
		}
	}

	// A direct pair goes on while one end has the new CA, and the other the old.
	awaitProblem(t, c.left, "has another CA", "twill trust-ca")
	mustRefuseCommand(t, c.left.Twill("trust-ca", pin), "stop it first")
	for _, h := range []*lab.Host{c.left, dark, c.right} {
		h.Daemon().Stop()
		h.MustTwill("trust-ca", pin)
		h.Restart("agent")
		awaitLinks(t, h, c.server)
		lab.MustReach(t, c.a, c.b)
	}
	if err := os.RemoveAll(filepath.Join(second.DataDir, "server")); err != nil {
		t.Fatal(err)
	}
	second.MustTwill("trust-ca", c.server.ServerToken())
	second.StartFurtherServer(c.server)
	awaitLinks(t, dark, c.server, second)
	for _, stream := range streams {
		mustSurvive(t, stream)
	}
	after := listNodes(t, second)
	for name, was := range before {
		if now := after[name]; now.ID != was.ID || !reflect.DeepEqual(now.Blocks, was.Blocks) {
			t.Errorf("%+v has become %+v", was, now)
		}
	}

	// A server that still has the old CA is a stranger to a node that is sent to it.
	old := c.Site("old", lab.Public).Host("old")
	mustRefuseCommand(t, old.Twill("trust-ca", pin), "no node has joined")
	old.MustTwill("snapshot", "restore", file)
	old.StartServer()
	c.server.Daemon().Kill()
	second.Daemon().Kill()
	c.left.Daemon().Stop()
	mustRefuseStart(t, c.left, joinArgs(c.left, old, oldToken), "leave out the token")
	c.left.Restart("agent", "--server", old.URLFor(c.left))
	awaitProblem(t, c.left, "has another CA")
}

func logHas(h *lab.Host, text string) error {
	if !strings.Contains(h.Daemon().Log(), text) {
		return fmt.Errorf("%s has not logged %q", h.Name, text)
	}
	return nil
}
