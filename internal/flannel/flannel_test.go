package flannel

import (
	"fmt"
	"maps"
	"strings"
	"testing"
)

func TestParseNetConf(t *testing.T) {
	for text, want := range map[string]string{
		`{"Network": "10.244.0.0/16", "EnableNFTables": false, "Backend": {"Type": "vxlan", "DirectRouting": true}}`: "{[10.244.0.0/16] vxlan true}",
		"\ufeff{\r\n\"network\": \" 10.244.1.0/16 \",\r\n\"backend\": {\"type\": \"Host-GW\"}}\r\n":                  "{[10.244.0.0/16] host-gw false}",
		`{"Network": "10.42.0.0/16", "EnableIPv6": true, "IPv6Network": "fd42::/56"}`:                                "{[10.42.0.0/16 fd42::/56] udp false}",
		`{"Network": "10.42.0.0/16", "IPv6Network": "::/0", "Backend": {"Type": "wireguard"}}`:                       "{[10.42.0.0/16] wireguard false}",
		`{"EnableIPv4": false, "EnableIPv6": true, "IPv6Network": "fd42::/56"}`:                                      "{[fd42::/56] udp false}",

		`{"Network": "fd42::/56"}`:          `its Network, "fd42::/56", is not a range of that family`,
		`{}`:                                `its Network, "", is not a range of that family`,
		`{"EnableIPv4": false}`:             "it enables neither IPv4 nor IPv6",
		`{"Backend": {"Type": 1}}`:          "Backend.Type cannot be a JSON number",
		`[]`:                                "the whole file cannot be a JSON array",
		"Network: 10.244.0.0/16":            "it is not JSON",
		strings.Repeat("[", MaxNetConfSize): "it is not JSON",
		strings.Repeat(" ", 1<<20):          "it is larger than 64 KiB",
	} {
		conf, err := ParseNetConf(text)
		got := fmt.Sprint(conf)
		if err != nil {
			got = err.Error()
		}
		if !strings.HasPrefix(got, want) {
			t.Errorf("%.80q gives %s, want %s", text, got, want)
		}
	}
}

func FuzzParseNetConf(f *testing.F) {
	f.Add(`{"Network": "10.42.0.0/16", "EnableIPv6": true, "IPv6Network": "fd42::/56", "Backend": {"Type": "vxlan"}}`)
	f.Fuzz(func(t *testing.T, text string) {
		conf, err := ParseNetConf(text)
		if (err == nil) != (len(conf.Networks) > 0 && conf.Backend != "") {
			t.Errorf("got %+v and %v", conf, err)
		}
		for _, network := range conf.Networks {
			if !network.IsValid() || network != network.Masked() {
				t.Errorf("got the range %v", network)
			}
		}
	})
}

func TestAnnotationsBecomeFlags(t *testing.T) {
	annotations := map[string]string{
		Key + "backend-type": "vxlan", Key + "public-ip": "192.0.2.1",
		Key + "public-ip-overwrite": " 203.0.113.7\r\n", Key + "public-ipv6-overwrite": "2001:DB8::7",
		Key + "node-public-ip": "10.0.0.5", Key + "node-public-ipv6": "eth1,--relay",
	}
	lease := LeaseOf(annotations)
	if lease.Backend != "" || fmt.Sprint(lease.Garbled) != "["+Key+"node-public-ipv6]" {
		t.Errorf("with no kube-subnet-manager, got %+v", lease)
	}
	if got, want := lease.Flags(nil), (map[string]string{"node-external-ip": "203.0.113.7,2001:db8::7", "iface": "10.0.0.5"}); !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if got := lease.Flags(map[string]string{"public-ip": "198.51.100.1", "node-ip": "10.0.1.5"}); len(got) > 0 {
		t.Errorf("twill's own annotations should decide, and flannel's gave %v", got)
	}
	if annotations[Key+"kube-subnet-manager"] = "true"; LeaseOf(annotations).Backend != "vxlan" {
		t.Errorf("got %+v", LeaseOf(annotations))
	}
}
