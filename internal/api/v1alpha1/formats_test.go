package v1alpha1_test

import (
	"net/netip"
	"testing"

	api "github.com/twillnet/twill/internal/api/v1alpha1"
	"github.com/twillnet/twill/internal/frozen"
)

var condition = api.Condition{Type: "Ready", Status: "True", Reason: api.StateActive, Message: "all is well", LastTransitionTime: frozen.Time}

func TestTheFirstClusterCIDROpens(t *testing.T) {
	frozen.JSON(t, "testdata/v1/clustercidr.json", api.ClusterCIDR{
		APIVersion: api.APIVersion, Kind: api.KindClusterCIDR, Metadata: api.Metadata{Name: "spare", CreationTimestamp: frozen.Time},
		Spec: api.ClusterCIDRSpec{
			IPv4: "10.50.0.0/16", IPv6: "fd50::/56", PerNodeHostBits: 8, PerNodeHostBitsIPv6: 64,
			NodeSelector: &api.NodeSelector{Terms: []api.SelectorTerm{{
				MatchExpressions: []api.Requirement{{Key: "site", Operator: api.Exists}},
				MatchFields:      []api.Requirement{{Key: "metadata.name", Operator: api.NotIn, Values: []string{"home"}}},
			}}},
		},
		Status: api.ClusterCIDRStatus{
			State: api.StateTerminating, Message: "it waits", BlocksUsed: 1, BlocksFree: 255, MatchingNodes: 2, Conditions: []api.Condition{condition},
			Held: []api.HeldBlock{{Node: "cloud", Block: netip.MustParsePrefix("10.50.0.0/24"), Why: "it has pods"}},
		},
	})
}

func TestTheFirstExposureOpens(t *testing.T) {
	frozen.JSON(t, "testdata/v1/exposure-spec.json", api.ExposureSpec{
		Exposed:  api.Exposed{Service: api.ServicePort{Name: "apiserver", Port: 443}, Hostname: "a.example.com", NodePort: 30443, FrontPort: 6443},
		Strategy: api.Tunneling, Address: "203.0.113.7", Retire: []api.Strategy{api.NodePort, api.LoadBalancer},
		Ports:       []api.NamedPort{{Name: "konnectivity", Exposed: api.Exposed{Service: api.ServicePort{Name: "konnectivity", Port: 8132}}}},
		Front:       api.FrontSpec{Annotations: map[string]string{"example.com/internal": "true"}, Class: new("")},
		Certificate: &api.CertificateSpec{CASecret: "ca", SecretName: "serving", Names: []string{"10.96.0.1"}},
	})
	frozen.JSON(t, "testdata/v1/exposure-status.json", api.ExposureStatus{
		ObservedGeneration: 2, Strategy: api.Tunneling, URL: "https://203.0.113.7:443", ServerName: "a.example.com", Conditions: []api.Condition{condition},
		Ports: []api.PortStatus{{Name: api.MainPort, Address: "203.0.113.7:443", ServerName: "a.example.com", Connect: "apiserver.a.svc:443"}},
		Candidates: []api.Candidate{{
			Strategy: api.Tunneling, Address: "203.0.113.7", Port: 443, ServerName: "a.example.com", Kind: api.KindPublicIPv4,
			Probe: api.Unreachable, ProbeError: "refused", Proved: true, Chosen: true, Why: "it is pinned",
		}},
		Ways: []api.Way{
			{Strategy: api.Tunneling, State: api.WayPublished, Pinned: "203.0.113.7", Since: frozen.Time, Ports: []api.WayPort{{Name: api.MainPort, Hostname: "a.example.com"}}},
			{Strategy: api.NodePort, State: api.WayOld, Ports: []api.WayPort{{Name: api.MainPort, GatewayPort: 20000}}},
			{Strategy: api.LoadBalancer, State: api.WayStarting, Ports: []api.WayPort{{Name: api.MainPort, GatewayPort: 20001}}},
		},
		Certificate: api.CertificateStatus{Names: []string{"a.example.com"}, NotAfter: frozen.Time},
	})
}
