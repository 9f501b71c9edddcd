//go:build linux

package e2e

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/twillnet/twill/lab"
)

var previousBuild = flag.String("previous", "", "a folder with twill and twill-cni of an earlier revision, for the tests of two builds")

// A mixture is a cluster whose machines each run one of two builds.
type mixture struct {
	*council
	t *testing.T
	// old and current are folders for Host.Programs.
	old, current string
	hosts        []*lab.Host
	pods         []*lab.Pod
}

func newMixture(t *testing.T) *mixture {
	if *previousBuild == "" {
		t.Skip("it needs a second build: run 'make test-upgrade'")
	}
	t.Parallel()
	c := newCouncil(t)
	m := &mixture{council: c, t: t, old: *previousBuild, current: filepath.Dir(c.Binary("twill"))}
	for _, h := range c.servers() {
		h.Programs = m.old
	}
	return m
}

// join adds a node that runs a build, with a pod.
func (m *mixture) join(name string, nat lab.NAT, build string) *lab.Host {
	h := m.Site(name, nat).Host(name)
	h.Programs = build
	h.StartAgent(m.a)
	m.keep(h)
	return h
}

func (m *mixture) keep(h *lab.Host) {
	m.hosts, m.pods = append(m.hosts, h), append(m.pods, h.AddPod("on-"+h.Name))
}

// move restarts a machine on a build, with the data directory and the flags that it had.
func (m *mixture) move(h *lab.Host, build string) {
	m.t.Helper()
	h.Programs = build
	h.Restart()
	awaitSession(m.t, h)
	m.mustRunPlugin(h, build)
	m.mustWork()
}

func (m *mixture) mustRunPlugin(h *lab.Host, build string) {
	m.t.Helper()
	h.Run("cmp", filepath.Join(build, "twill-cni"), filepath.Join(h.CNIBinDir, "twill-cni"))
}

// mustWork checks each pod's lease and address, and that all reach each other.
func (m *mixture) mustWork() {
	m.t.Helper()
	for i, pod := range m.pods {
		if err := pod.Check(); err != nil {
			m.t.Fatalf("the pod on %s: %v", pod.Host.Name, err)
		}
		for _, other := range m.pods[:i] {
			lab.MustReach(m.t, pod, other)
		}
	}
}

// mustTakeNewPods also has a server put a question to every agent, whichever its build.
func (m *mixture) mustTakeNewPods(round string) {
	m.t.Helper()
	for _, h := range m.hosts {
		pod := h.AddPod(round + "-" + h.Name)
		lab.MustReach(m.t, pod, m.pods[0])
		pod.Delete()
		lab.Eventually(m.t, lab.Patience, func() error { return m.a.Twill("status", "--node", h.Name).Err })
	}
}

func TestTwoBuildsUpgradeAndRollBackUnderStreams(t *testing.T) {
	for name, serversFirst := range map[string]bool{"servers first": true, "agents first": false} {
		t.Run(name, func(t *testing.T) {
			m := newMixture(t)
			m.a.StartServer("--cluster-cidr", podRangeBoth)
			m.grow()
			for _, h := range m.servers() {
				m.keep(h)
			}
			agents := []*lab.Host{m.join("home", lab.Restricted, m.old), m.join("dark", lab.NoUDP, m.old)}
			m.mustWork()
			streams := []*lab.Stream{lab.StartStream(m.pods[3], m.pods[0]), lab.StartStream(m.pods[3], m.pods[4]), lab.StartStream(m.pods[1], m.pods[2])}
			before := listNodes(t, m.a)

			first, second := m.servers(), agents
			if !serversFirst {
				first, second = second, first
			}
			for i, stage := range []struct {
				hosts []*lab.Host
				build string
			}{{first, m.current}, {second, m.current}, {second, m.old}, {first, m.old}} {
				for _, h := range stage.hosts {
					m.move(h, stage.build)
				}
				m.mustTakeNewPods(fmt.Sprint("stage", i))
				// Each build writes records for the other to read, and admits a node of the other.
				token := issueToken(m.a, "create")
				if _, listed := findToken(t, m.a, token); !listed {
					t.Errorf("stage %d: a new token is not listed", i)
				}
				if i == 0 || i == 2 {
					m.join(fmt.Sprint("late", i), lab.Symmetric, map[string]string{m.old: m.current, m.current: m.old}[m.a.Programs])
				}
			}
			m.mustWork()
			for _, stream := range streams {
				mustSurvive(t, stream)
			}
			after := listNodes(t, m.c)
			for name, was := range before {
				if now := after[name]; now.ID != was.ID || !reflect.DeepEqual(now.Blocks, was.Blocks) || now.Version != was.Version {
					t.Errorf("%+v has become %+v", was, now)
				}
			}
		})
	}
}

func TestTwoBuildsShareSnapshotsPluginsAndCommands(t *testing.T) {
	for name, forwards := range map[string]bool{"old to current": true, "current to old": false} {
		t.Run(name, func(t *testing.T) {
			m := newMixture(t)
			one, other := m.old, m.current
			if !forwards {
				one, other = other, one
			}
			m.a.Programs, m.b.Programs = one, other
			m.a.StartServer()
			m.keep(m.a)
			home := m.join("home", lab.Restricted, one)

			// The files on the disk are replaced before the daemon is restarted.
			m.a.Programs = other
			plugin := filepath.Join(home.CNIBinDir, "twill-cni")
			if err := os.Remove(plugin); err != nil {
				t.Fatal(err)
			}
			home.Run("cp", filepath.Join(other, "twill-cni"), plugin)
			m.mustWork()
			m.mustTakeNewPods("mixed")
			m.mustRunPlugin(home, other)

			m.b.StartFurtherServer(m.a)
			file, before := filepath.Join(m.a.Dir, "backup"), listNodes(t, m.a)
			m.a.MustTwill("snapshot", "save", file)
			m.a.Daemon().Stop()
			m.b.Daemon().Stop()
			m.a.MustTwill("snapshot", "restore", file)
			m.move(m.a, other)
			awaitLinks(t, home, m.a)
			if now := listNodes(t, m.a)["home"]; now.ID != before["home"].ID {
				t.Errorf("%+v has become %+v", before["home"], now)
			}
		})
	}
}
