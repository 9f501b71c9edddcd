package k3s

import (
	"net/netip"
	"testing"
)

func TestTheCommandLineOverridesTheConfigFile(t *testing.T) {
	for args, want := range map[string]bool{
		`["server"]`:                            false,
		`["server","--flannel-backend","none"]`: true,
		`["server","--flannel-backend","none","--flannel-backend","wireguard-native"]`: false,
		`["server","--flannel-backend","vxlan","--flannel-backend=none"]`:              true,
	} {
		if got := StartOf(map[string]string{"k3s.io/node-args": args}).TurnsFlannelOff(); got != want {
			t.Errorf("%s: flannel is off: %v, want %v", args, got, want)
		}
	}

	agent := StartOf(map[string]string{
		"rke2.io/node-args": `["agent","--server","https://10.0.0.1:9345","--server","https://[2001:db8::7]:9345"]`,
		"rke2.io/node-env":  `{"RKE2_URL":"https://10.0.0.2:9345"}`,
	})
	if got := agent.JoinedAt(); got != netip.MustParseAddr("2001:db8::7") || agent.IsServer() {
		t.Errorf("%+v has joined at %s", agent, got)
	}
}

func FuzzStartOf(f *testing.F) {
	f.Add(`["server","--flannel-backend"]`, `{"K3S_URL":"https://[::1]:6443"}`)
	f.Add(`["agent",7]`, `[]`)
	f.Fuzz(func(t *testing.T, args, env string) {
		s := StartOf(map[string]string{"k3s.io/node-args": args, "k3s.io/node-env": env})
		if says := s.IsServer() || s.TurnsFlannelOff() || s.JoinedAt().IsValid() || s.Args.IsOn("--rootless"); says && s.Program != "k3s" {
			t.Errorf("annotations that cannot be read gave %+v", s)
		}
	})
}
