package server

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/twillnet/twill/internal/control"
	"github.com/twillnet/twill/internal/kube/kubeapi"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/registry"
	"github.com/twillnet/twill/internal/statefile"
	"github.com/twillnet/twill/internal/version"
	"github.com/twillnet/twill/internal/wake"
)

// This file tells agents in a cluster where the servers are, and how to recognise them.

const onlyPrivate = "this server knows only private addresses of itself, so nodes on other networks cannot reach it: " +
	"give 'twill manifest' --advertise with a public address or name, or give its Node an ExternalIP"

func (f *follower) keepPublished(ctx context.Context) {
	client := f.client.Load()
	var checked []string
	for ctx.Err() == nil {
		f.hub.setServers(f.registry.Directory())
		node, own, err := f.describeSelf(ctx, client)
		if err == nil {
			err = f.publish(ctx, client, own)
		}
		if err == nil && !slices.Equal(checked, own.Hosts) {
			f.log.Info("published this server", "hosts", own.Hosts)
			if checked = own.Hosts; !anyPublic(ctx, own.Hosts) {
				f.log.Warn(onlyPrivate)
				f.warn(ctx, client.Tell(ctx, node, kubeapi.Event{Warning: true, Reason: "OnlyPrivateAddresses", Message: "twill: " + onlyPrivate}))
			}
		}
		wait := surveyInterval
		if err != nil {
			wait = time.Second
		}
		if !kubeapi.IsStale(err) { // another server has published at the same moment
			f.warn(ctx, err)
		}
		wake.Sleep(ctx, passRest, nil)
		wake.Sleep(ctx, wait, f.serversStale)
	}
}

// describeSelf gathers every address at which the server may be reached, the likeliest first.
func (f *follower) describeSelf(ctx context.Context, client *kubeapi.Client) (kubeapi.Node, model.Server, error) {
	own := model.Server{Name: f.name, Port: f.config.Port}
	node, found, err := client.Node(ctx, own.Name)
	if err == nil && !found {
		err = fmt.Errorf("there is no Node %s, on which this server is said to run", own.Name)
	}
	certified, certificateErr := client.CertificateNames(ctx)
	if err := errors.Join(err, certificateErr); err != nil {
		return node, own, err
	}
	var texts []string
	for _, host := range f.config.Advertise {
		texts = append(texts, string(host))
	}
	for _, addr := range slices.Concat(f.overwritesOf(node), node.External, node.Internal) {
		texts = append(texts, addr.String())
	}
	for _, address := range f.config.APIServers {
		texts = append(texts, address.Host)
	}
	ranges := f.registry.Layout().View()
	for _, text := range slices.Concat(texts, node.ExternalNames, certified) {
		host, err := control.ParseHost(text)
		addr, _ := netip.ParseAddr(string(host))
		inside := addr.IsValid() && (!addr.IsGlobalUnicast() || model.Covers(ranges.Services, addr) || model.Covers(ranges.Pods, addr))
		if err == nil && !inside && !slices.Contains(own.Hosts, string(host)) && len(own.Hosts) < model.MaxHosts {
			own.Hosts = append(own.Hosts, string(host))
		}
	}
	return node, own, nil
}

func (f *follower) publish(ctx context.Context, client *kubeapi.Client, own model.Server) error {
	if err := f.registry.SetServer(ctx, registry.Server{Server: own, Version: version.String()}); err != nil {
		return err
	}
	running, err := client.ServerNodes(ctx)
	for _, s := range f.registry.Directory() {
		// If this server's own pod is not among them, the labels are not the manifest's.
		if err == nil && slices.Contains(running, own.Name) && !slices.Contains(running, s.Name) {
			err = f.registry.RemoveServer(ctx, s.Name)
		}
	}
	servers := f.registry.Directory()
	f.hub.setServers(servers)
	content, encodeErr := statefile.Encode(control.DirectoryFormat, control.Directory{Pin: f.registry.CA().Pin(), Servers: servers})
	if encodeErr != nil {
		return encodeErr
	}
	return errors.Join(err, client.Publish(ctx, control.DirectoryFile, string(content)))
}

func anyPublic(ctx context.Context, hosts []string) bool {
	return slices.ContainsFunc(hosts, func(host string) bool {
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		addrs, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", host) // a name that has none is of no use
		return slices.ContainsFunc(addrs, func(addr netip.Addr) bool { return model.IsPublic(addr.Unmap()) })
	})
}
