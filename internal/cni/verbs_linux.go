package cni

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/version"

	"github.com/twillnet/twill/internal/hostnet/podlink"
	"github.com/twillnet/twill/internal/podapi"
)

func add(args *skel.CmdArgs) (err error) {
	conf, err := parseTwillConf(args.StdinData)
	if err != nil {
		return err
	}
	previous, err := conf.previous()
	if err != nil {
		return err
	}
	ports, err := conf.hostPorts()
	if err != nil {
		return err
	}
	sandbox, err := podlink.OpenSandbox(args.Netns)
	if err != nil {
		return err
	}
	defer sandbox.Close()

	// The veth comes first: the agent reclaims any lease that has none.
	attachment := attachmentOf(args)
	host, err := sandbox.Create(attachment)
	if err != nil {
		return err
	}
	defer func() {
		if err == nil {
			return
		}
		if undoErr := detach(conf.Socket, attachment); undoErr != nil {
			err = fmt.Errorf("%w (and undoing it failed: %w)", err, undoErr)
		}
	}()
	req := podapi.Request{Op: podapi.OpLease, Network: conf.Name, Attachment: attachment, Pod: podOf(args.Args), Ports: ports}
	lease, err := ask(conf.Socket, req, replyTimeout)
	if err != nil {
		return err
	}
	mac, err := sandbox.Configure(host, args.IfName, lease)
	if err != nil {
		return err
	}
	result := extendResult(previous, lease,
		// bandwidth knows the host's end by its lack of a sandbox.
		&current.Interface{Name: host.Name, Mac: host.MAC, Mtu: lease.MTU},
		&current.Interface{Name: args.IfName, Mac: mac, Mtu: lease.MTU, Sandbox: args.Netns},
	)
	if !conf.DNS.IsEmpty() {
		result.DNS = conf.DNS
	}
	return types.PrintResult(result, conf.CNIVersion)
}

func del(args *skel.CmdArgs) error {
	conf, err := parseNetconf(args.StdinData)
	if err != nil {
		return err
	}
	return errors.Join(detach(conf.Socket, attachmentOf(args)), handOver(args, runtimeCache))
}

// detach needs neither the pod's namespace nor the agent.
func detach(socket string, a podapi.Attachment) error {
	if err := podlink.Remove(podlink.Name(a)); err != nil {
		return err
	}
	// An agent that misses this finds the link gone, and reclaims the lease itself.
	_, _ = askOnce(socket, podapi.Request{Op: podapi.OpRelease, Attachment: a}, briefTimeout)
	return nil
}

func check(args *skel.CmdArgs) error {
	conf, mac, addrs, err := parseCheck(args)
	if err != nil {
		return err
	}
	sandbox, err := podlink.OpenSandbox(args.Netns)
	if err != nil {
		return err
	}
	defer sandbox.Close()

	attachment := attachmentOf(args)
	host, err := podlink.Find(podlink.Name(attachment))
	if errors.Is(err, podlink.ErrGone) {
		return types.NewError(types.ErrUnknownContainer, fmt.Sprintf("container %s has no twill interface %s: recreate the pod", args.ContainerID, args.IfName), "")
	}
	if err != nil {
		return err
	}
	lease, err := ask(conf.Socket, podapi.Request{Op: podapi.OpCheck, Attachment: attachment}, replyTimeout)
	if err != nil {
		return err
	}
	ours, err := leasedAmong(addrs, lease)
	if err != nil {
		return err
	}
	if err := sandbox.Verify(host, args.IfName, mac, ours); err != nil {
		return fmt.Errorf("%w: recreate the pod", err)
	}
	return nil
}

// Main runs the plugin and returns its exit status. Under the name "loopback"
// it stands in for that reference plugin, which containerd cannot do without.
func Main() int {
	if filepath.Base(os.Args[0]) == "loopback" {
		// There is nothing to delete: lo ends with its namespace.
		return run(skel.CNIFuncs{Add: addLoopback, Check: checkLoopback}, version.All)
	}
	return run(skel.CNIFuncs{Add: add, Del: del, Check: check, Status: status, GC: collect}, versions)
}
