// Package checkup observes a host for a doctor: it reads its state, and sends real packets. It
// changes nothing, needs no agent, and leaves every verdict to package diagnose.
package checkup

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/twillnet/twill/internal/cni/install"
	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/flannel"
	"github.com/twillnet/twill/internal/hostnet"
	"github.com/twillnet/twill/internal/links"
	"github.com/twillnet/twill/internal/model"
)

// CNI says where to look for the CNI files, and whether twill's should be there by now.
type CNI struct {
	ConfDir, BinDir string
	Installed       bool
	// Migration is zero unless the node has something of flannel's, whose links are then no fault.
	Migration model.Migration
}

// Host returns what can be seen of this one, and what cannot.
func Host(ctx context.Context, overrides links.Overrides, cni CNI) (h diagnose.Host, gaps []diagnose.Gap) {
	var asking sync.WaitGroup
	var proxy *diagnose.KubeProxy
	asking.Go(func() { proxy = askKubeProxy(ctx, kubeProxyURL) })

	if hostLinks, err := hostnet.Links(); err != nil {
		gaps = append(gaps, diagnose.Gap{Check: "the links", Why: err.Error()})
	} else {
		h.Addresses, h.Networks = networksOf(hostLinks, overrides)
	}
	if cni.Migration != (model.Migration{}) {
		h.Networks = slices.DeleteFunc(h.Networks, func(n model.Network) bool { return flannel.IsLink(n.Link) })
	}
	h.CNIInFront = install.ShadowedBy(cni.ConfDir, cni.Migration.Stage)
	for _, path := range install.Needed(cni.ConfDir, cni.BinDir, cni.Migration.Stage) {
		if _, err := os.Stat(path); cni.Installed && errors.Is(err, fs.ErrNotExist) {
			h.CNIMissing = append(h.CNIMissing, path)
		}
	}
	gaps = append(gaps, lookDeeper(ctx, &h)...)
	asking.Wait()
	h.KubeProxy = proxy
	return h, gaps
}

func networksOf(hostLinks []links.Link, overrides links.Overrides) (addresses, networks []model.Network) {
	choice, _ := links.Choose(hostLinks, overrides, hostnet.RouteTo) // the agent names an override that matches nothing
	offers := choice.Offers()
	for _, l := range hostLinks {
		for _, a := range l.Addrs {
			if len(addresses) < model.MaxCandidates && slices.ContainsFunc(offers, func(o links.Offer) bool { return o.Addr == a.Addr() && o.Link.Name == l.Name }) {
				addresses = append(addresses, model.Network{Link: l.Name, Prefix: a.Prefix})
			}
			// kube-proxy's link has an address for each Service.
			if len(networks) < model.MaxNetworks && a.Addr().IsGlobalUnicast() && !strings.HasPrefix(l.Name, "kube-") {
				networks = append(networks, model.Network{Link: l.Name, Prefix: a.Masked()})
			}
		}
	}
	return addresses, networks
}

const kubeProxyURL = "http://127.0.0.1:10249/configz"

// askKubeProxy returns nil if nothing tells.
func askKubeProxy(ctx context.Context, url string) *diagnose.KubeProxy {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil
	}
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request) // with no proxy, and no redirect
	if err != nil {
		return nil
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(io.LimitReader(response.Body, 64<<10))
	return parseKubeProxy(text)
}

// parseKubeProxy takes the layouts from before and after Kubernetes 1.31.
func parseKubeProxy(text []byte) *diagnose.KubeProxy {
	type masquerade struct{ MasqueradeAll bool }
	var configz struct {
		Config *struct {
			Mode, ClusterCIDR, DetectLocalMode string
			DetectLocal                        struct{ ClusterCIDRs []string }
			Linux, IPTables, NFTables          masquerade
		} `json:"kubeproxy.config.k8s.io"`
	}
	if json.Unmarshal(text, &configz) != nil || configz.Config == nil {
		return nil
	}
	c := configz.Config
	proxy := &diagnose.KubeProxy{MasqueradeAll: c.Linux.MasqueradeAll || c.IPTables.MasqueradeAll || c.NFTables.MasqueradeAll}
	for _, cidr := range append(c.DetectLocal.ClusterCIDRs, strings.Split(c.ClusterCIDR, ",")...) {
		if prefix, err := netip.ParsePrefix(strings.TrimSpace(cidr)); err == nil && (c.DetectLocalMode == "" || c.DetectLocalMode == "ClusterCIDR") {
			proxy.ClusterCIDRs = append(proxy.ClusterCIDRs, prefix)
		}
	}
	return proxy
}

func describeLinks() string {
	all, err := net.Interfaces()
	if err != nil {
		return err.Error() + "\n"
	}
	var text strings.Builder
	for _, link := range all {
		addrs, _ := link.Addrs() // it may just have gone
		fmt.Fprintf(&text, "link %d %s mtu %d <%v> %v\n", link.Index, link.Name, link.MTU, link.Flags, addrs)
	}
	return text.String()
}
