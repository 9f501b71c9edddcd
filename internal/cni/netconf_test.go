package cni

import (
	"io"
	"net/netip"
	"slices"
	"strings"
	"testing"

	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/twillnet/twill/internal/podapi"
)

// FuzzNetconf checks that any prevResult that parses can be extended and printed in every version.
func FuzzNetconf(f *testing.F) {
	f.Add(`{"socket":"/s","prevResult":{"interfaces":[{"name":"eth0","sandbox":"/n"}],"ips":[{"interface":0,"address":"10.0.0.2/32"}]}}`, "K8S_POD_NAME=p;x")
	f.Add(`{"socket":"/s","prevResult":{"interfaces":[null],"ips":[null],"routes":[null]}}`, "")
	f.Add(`{"socket":"/s","cni.dev/attachments":[{"containerID":"c","ifname":"e"}]}`, "=;")
	added := podapi.Address{IP: netip.MustParseAddr("10.42.1.2"), Gateway: netip.MustParseAddr("10.42.1.1")}
	f.Fuzz(func(t *testing.T, data, cniArgs string) {
		if pod := podOf(cniArgs); strings.Contains(pod.Name, ";") {
			t.Errorf("the pod's name is %q", pod.Name)
		}
		conf, err := parseTwillConf([]byte(data))
		if err != nil {
			return
		}
		if keep, given, _ := conf.validAttachments(); len(keep) > 0 && !given {
			t.Errorf("%v counts as no list", keep)
		}
		previous, err := conf.previous()
		if err != nil {
			return
		}
		result := extendResult(previous, podapi.Lease{Addresses: []podapi.Address{added}}, &current.Interface{Name: "eth0", Sandbox: "/n"})
		if _, addrs := findInResult(result, "eth0"); !slices.Contains(addrs, added) {
			t.Errorf("the result has only %v", addrs)
		}
		for _, v := range []string{"0.3.0", "0.4.0", "1.1.0"} {
			if converted, err := result.GetAsVersion(v); err == nil {
				_ = converted.PrintTo(io.Discard)
			}
		}
	})
}
