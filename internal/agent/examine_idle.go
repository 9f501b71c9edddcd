package agent

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"sync"

	"github.com/twillnet/twill/internal/checkup"
	"github.com/twillnet/twill/internal/datadir"
	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/footprint"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/statefile"
)

// ExamineIdle tests a host whose agent does not answer, by its saved state and by the flags that it would be started with.
// It writes nothing. presumed are the pod ranges for a host that has no view.
func ExamineIdle(ctx context.Context, config Config, access Access, presumed []netip.Prefix, isHung bool) (diagnose.Exam, error) {
	ctx, cancel := context.WithTimeout(ctx, trialTime+stunTime)
	defer cancel()
	dir := stateDir(config.DataDir)
	hostname, _ := os.Hostname()
	name, _ := model.ParseNodeName(hostname)
	exam := diagnose.Exam{Agent: diagnose.AgentAbsent, Gaps: []diagnose.Gap{{Check: "paths, pods, Services and DNS", Why: "that takes a running agent"}}}
	id, err := statefile.Load[identity](identityPath(dir), identityFormat)
	if errors.Is(err, fs.ErrPermission) {
		return exam, err
	} else if err != nil && !errors.Is(err, fs.ErrNotExist) {
		exam.Problems = append(exam.Problems, diagnose.Problem{Code: diagnose.HostUnfit, Text: err.Error()})
	}
	_, tokenErr := os.Stat(filepath.Join(config.DataDir, datadir.ServerTokenFile)) // a server need not be a node
	if isHung {
		exam.Agent = diagnose.AgentHung
	} else if len(id.Certificate) > 0 || tokenErr == nil {
		exam.Agent = diagnose.AgentStopped
	}
	exam.Node, exam.Port = cmp.Or(id.Name, config.Name, name, "this-host"), config.Port

	saved, _ := loadSaved(dir, slog.New(slog.DiscardHandler)) // of a newer twill, it is as good as none
	exam.PodRanges, exam.ServiceRanges = saved.View.Ranges.Pods, saved.View.Ranges.Services
	if self, found := saved.View.Find(exam.Node); !found {
		exam.PodRanges, exam.Presumed = presumed, true
		exam.Gaps = append(exam.Gaps, diagnose.Gap{Check: "overlaps with the cluster's ranges", Why: "only a member knows them, so only --cluster-cidr or the default was tried"})
	} else {
		for _, c := range self.Presence.Candidates {
			if c.Origin == model.OriginLocal {
				exam.Port = cmp.Or(exam.Port, c.Addr.Port())
			}
		}
	}
	if exam.Port = cmp.Or(exam.Port, model.DefaultNodePort); !isHung {
		exam.Problems = append(exam.Problems, checkup.Obstacles(exam.Port)...)
	}

	var testing sync.WaitGroup
	servers := newServerList(dir, cmp.Or(access.Server, id.Server), cmp.Or(access.Token.Pin, id.Pin), nil)
	if known, err := loadServers(dir); err == nil {
		servers.resume(known)
	}
	switch {
	case tokenErr == nil: // its server is this very process
	case len(servers.addresses(anyServer)) == 0:
		exam.Gaps = append(exam.Gaps, diagnose.Gap{Check: "the way to the server", Why: "none is known: add --server"})
	default:
		testing.Go(func() { exam.Servers = tryServersAndPorts(ctx, servers) })
	}
	cni := checkup.CNI{ConfDir: config.CNI.ConfDir, BinDir: config.CNI.BinDir}
	if record, err := footprint.Load(config.DataDir); err == nil && len(record.CNI) > 0 {
		last := record.CNI[len(record.CNI)-1]
		cni = checkup.CNI{ConfDir: last.ConfDir, BinDir: last.BinDir, Installed: true}
	}
	self, _ := saved.View.Find(exam.Node)
	cni.Migration.Stage = self.Stage
	host, gaps := checkup.Host(ctx, config.Overrides, cni)
	testing.Wait()
	exam.Host, exam.Gaps = host, append(exam.Gaps, gaps...)
	for i, s := range exam.Servers {
		if s.Reach == diagnose.ReachOpen && (s.UDP == nil || !s.UDP.FromAnyPort && s.Port != model.DefaultServerPort) {
			exam.Servers[i].UDP = nil
			exam.Gaps = append(exam.Gaps, diagnose.Gap{Check: "UDP to the server", Why: "none came back from " + s.Address + ", but that may be a proxy's address"})
		}
	}
	return exam, nil
}

// tryServersAndPorts has no session to learn the UDP ports from, and tries those that a server has unless told otherwise.
func tryServersAndPorts(ctx context.Context, servers *serverList) []diagnose.ServerTrial {
	connecting, cancel := context.WithTimeout(ctx, trialTime)
	defer cancel()
	trials := tryServers(connecting, servers)
	var trying sync.WaitGroup
	for i, t := range trials {
		for _, address := range servers.addresses(t.Name) {
			if t.Reach != diagnose.ReachOpen || address.String() != t.Address {
				continue
			}
			trying.Go(func() {
				var ports serverPorts
				addrs, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", string(address.Host)) // behind a proxy there may be none
				for _, addr := range addrs {
					addr = addr.Unmap()
					ports.first = append(ports.first, netip.AddrPortFrom(addr, model.DefaultServerPort), netip.AddrPortFrom(addr, address.Port))
					ports.second = append(ports.second, netip.AddrPortFrom(addr, model.DefaultNodePort))
				}
				if len(addrs) > 0 {
					trials[i].UDP = new(tryPorts(ctx, ports))
				}
			})
		}
	}
	trying.Wait()
	return trials
}
