package expose

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	api "github.com/twillnet/twill/internal/api/v1alpha1"
	"github.com/twillnet/twill/internal/model"
)

const (
	// TunnelPort is the name of the shared front's port for Tunneling.
	TunnelPort = "tunnel"
	// sharedPrefix marks the shared front's ports that the gateway has added.
	sharedPrefix = "exposure-"
	// NoGateways is the reason of a Service NAME-front that has no endpoints.
	NoGateways api.State = "NoGateways"
)

// SharedPorts returns the ports that the shared front should have: others' as they are, and one
// for each port of a NodePort way.
func SharedPorts(have []ServicePort, all []Exposure) []ServicePort {
	want := map[uint16]bool{}
	for _, e := range all {
		for _, way := range e.Status.Ways {
			for _, p := range way.Ports {
				if way.Strategy == api.NodePort && p.GatewayPort != 0 {
					want[p.GatewayPort] = true
				}
			}
		}
	}
	ports := slices.DeleteFunc(slices.Clone(have), func(p ServicePort) bool { return strings.HasPrefix(p.Name, sharedPrefix) && !want[p.Port] })
	for _, p := range ports {
		delete(want, p.Port)
	}
	for _, port := range slices.Sorted(maps.Keys(want)) {
		ports = append(ports, ServicePort{Name: sharedPrefix + strconv.Itoa(int(port)), Protocol: "TCP", Port: port, Target: port})
	}
	return ports
}

// SharedFront describes the shared front's Service. advertised are further addresses of it.
func SharedFront(name string, s Service, advertised []string) Front {
	front := Front{Addresses: slices.Concat(s.Addresses, s.ExternalIPs, advertised), Ports: map[uint16]uint16{}}
	for _, p := range s.Ports {
		dialled := p.Port
		if s.Type == "NodePort" {
			dialled = p.NodePort
		}
		if p.Name == TunnelPort {
			front.Ports[0] = dialled
		} else if strings.HasPrefix(p.Name, sharedPrefix) {
			front.Ports[p.Target] = dialled
		}
	}
	switch {
	case front.Ports[0] == 0:
		front.Problem = Problemf("FrontMissing", "there is no Service %s with a port named %s: apply 'twill manifest --gateway' again, or give a gateway that is no pod its --front-address", name, TunnelPort)
	case len(front.Addresses) == 0:
		front.Problem = Problemf("AwaitingFront", "the Service %s has no address: wait for its load balancer, or name the nodes in the gateway's --front-address", name)
	}
	return front
}

// DirectFront describes gateways that have no Service, and that clients dial at their own ports.
func DirectFront(port uint16, advertised []string, all []Exposure) Front {
	return SharedFront("", Service{Ports: SharedPorts([]ServicePort{{Name: TunnelPort, Port: port}}, all)}, advertised)
}

// Nearest returns the addresses by which the cluster reaches such gateways. Those are the private
// ones if there are any, as there may be no hairpin to the others.
func Nearest(advertised []string) []netip.Addr {
	var private, public []netip.Addr
	for _, host := range advertised {
		if addr, err := netip.ParseAddr(host); err == nil && model.IsPublic(addr.Unmap()) {
			public = append(public, addr)
		} else if err == nil {
			private = append(private, addr)
		}
	}
	if len(private) > 0 {
		return private
	}
	return public
}

// For returns the shared front as one way sees it.
func (f Front) For(way api.Way) Front {
	if way.Pinned != "" && f.Ports[0] != 0 {
		f.Problem = Problem{}
	}
	for _, p := range way.Ports {
		if f.Ports[p.GatewayPort] == 0 && f.Refusal != "" {
			f.Problem = Problemf("FrontRefused", "Kubernetes refuses the shared front a further port: %s", f.Refusal)
		} else if f.Ports[p.GatewayPort] == 0 {
			f.Problem = cmp.Or(f.Problem, Problemf("AwaitingFront", "the shared front does not have the port %d yet", p.GatewayPort))
		}
	}
	return f
}

// OwnService returns the Service NAME-front that a LoadBalancer way should have.
func OwnService(e Exposure, way api.Way, annotations map[string]string, class string) (Service, Problem) {
	s := Service{Exposure: e.Name, OwnerUID: e.UID, Class: class, Annotations: map[string]string{}}
	maps.Copy(s.Annotations, annotations)
	maps.Copy(s.Annotations, e.Spec.Front.Annotations)
	if e.Spec.Front.Class != nil {
		s.Class = *e.Spec.Front.Class
	}
	var problem Problem
	for _, spec := range e.Spec.AllPorts() {
		p := ServicePort{Name: spec.Name, Protocol: "TCP", Port: cmp.Or(spec.FrontPort, spec.Service.Port), Target: way.Port(spec.Name).GatewayPort}
		if slices.ContainsFunc(s.Ports, func(other ServicePort) bool { return other.Port == p.Port }) {
			problem = Problemf("InvalidPort", "two ports would be %d on the load balancer: give %s a frontPort", p.Port, p.Name)
		} else if p.Target != 0 {
			s.Ports = append(s.Ports, p)
		}
	}
	return s, problem
}

// Fulfils reports whether a Service needs no write to be like one from OwnService.
func (s Service) Fulfils(want Service) bool {
	same := func(a, b ServicePort) bool { a.NodePort = 0; return a == b }
	return s.Type == "LoadBalancer" && len(s.Selector) == 0 && s.OwnerUID == want.OwnerUID &&
		maps.Equal(s.Annotations, want.Annotations) && slices.EqualFunc(s.Ports, want.Ports, same)
}

// OwnFront describes the Service NAME-front, which may be zero. Its externalIPs do not count,
// as the tenant can write them.
func OwnFront(id ID, way api.Way, have, want Service) Front {
	if have.Version != "" && have.Exposure != id.Name {
		return Front{Problem: Problemf("FrontRefused", "the Service %s exists, and is not this Exposure's: delete it, or rename the Exposure", id.FrontName())}
	}
	front := Front{Addresses: have.Addresses, Ports: map[uint16]uint16{}}
	for _, p := range have.Ports {
		if p.Target != 0 {
			front.Ports[p.Target] = p.Port
		}
	}
	switch {
	case have.Version == "" || !have.Fulfils(want):
		front.Problem = Problemf("AwaitingFront", "the Service %s is being written", id.FrontName())
	case want.Class != "" && have.Class != want.Class:
		front.Problem = Problemf("ClassIsFixed", "the Service %s has the class %q, which Kubernetes cannot change: delete it to get a new one, and likely a new address", id.FrontName(), have.Class)
	case len(have.Addresses) == 0 && way.Pinned == "":
		front.Problem = Problemf("AwaitingFront", "the Service %s has no address: wait for its load balancer, and check that it has the annotations and class that the cloud needs", id.FrontName())
	}
	return front
}
