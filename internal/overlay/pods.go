package overlay

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/twillnet/twill/internal/hns"
	"github.com/twillnet/twill/internal/ipam"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/podapi"
	"github.com/twillnet/twill/internal/wake"
)

// This file answers the CNI plugin.

// A census is the pods as of a revision of the blocks, after which a closed one gets no more.
type census struct {
	taken    bool
	revision model.Revision
	pods     []hns.Endpoint
}

// survey needs work to be held.
func (n *Node) survey() (endpoints []hns.Endpoint, err error) {
	n.mu.Lock()
	revision, id := n.want.Revision, n.network.ID
	n.mu.Unlock()
	if id != "" {
		if endpoints, err = n.service.Endpoints(id); err != nil {
			return nil, fmt.Errorf("list the endpoints: %w", err)
		}
	}
	pods := slices.DeleteFunc(slices.Clone(endpoints), func(e hns.Endpoint) bool { return !isPod(e) })
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.census.taken || n.census.revision != revision || len(n.census.pods) != len(pods) {
		wake.Nudge(n.changed)
	}
	n.census = census{taken: true, revision: revision, pods: pods}
	return endpoints, nil
}

// Changed receives when Usage may have.
func (n *Node) Changed() <-chan struct{} { return n.changed }

// Count returns the number of pods.
func (n *Node) Count() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return len(n.census.pods)
}

// Usage counts the pods in each of the node's blocks. It reports false until that is known.
func (n *Node) Usage(blocks []netip.Prefix) (model.Usage, bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	u := model.Usage{Revision: n.census.revision, Pods: map[netip.Prefix]int{}}
	for _, pod := range n.census.pods {
		for _, block := range blocks {
			if block.Contains(pod.Addresses[0].IP) {
				u.Pods[block]++
			}
		}
	}
	return u, n.census.taken
}

// OutdatedPods is for a range that has been added since they started. HNS may not take a change to a running pod's NAT.
func (n *Node) OutdatedPods() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, pod := range n.census.pods {
		nat, _ := hns.Find[hns.OutBoundNAT](pod.Policies)
		if len(nat.Exceptions) == 0 {
			continue // HNS may not return them
		}
		for _, r := range inside(n.want) {
			if !model.CoversAll(nat.Exceptions, r) {
				return fmt.Errorf("pods such as %v are older than the range %v, and take it for the internet: recreate them", pod.Addresses[0].IP, r)
			}
		}
	}
	return nil
}

// Handle answers one request of the plugin's.
func (n *Node) Handle(req podapi.Request) (lease podapi.Lease, err error) {
	if req.Op == podapi.OpStatus {
		return lease, n.ready()
	}
	n.work.Lock()
	defer n.work.Unlock()
	endpoints, err := n.survey()
	if err != nil {
		return lease, err
	}
	switch req.Op {
	case podapi.OpLease:
		lease, err = n.grant(req, endpoints)
	case podapi.OpCheck:
		return n.check(req.Attachment, endpoints)
	case podapi.OpCollect:
		err = n.collect(req.Keep, endpoints)
	default: // the plugin has deleted an endpoint, which the survey has shown
		return lease, nil
	}
	_, _ = n.survey() // Converge does so again soon
	return lease, err
}

func (n *Node) ready() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.obstacle != nil {
		return podapi.Refuse(podapi.NotReady, "%v", n.obstacle)
	}
	return nil
}

func (n *Node) grant(req podapi.Request, endpoints []hns.Endpoint) (podapi.Lease, error) {
	n.mu.Lock()
	want, network, obstacle := n.want, n.network, n.obstacle
	n.mu.Unlock()
	name := EndpointName(req.Attachment)
	switch {
	case obstacle != nil:
		return podapi.Lease{}, podapi.Refuse(podapi.NotReady, "%v", obstacle)
	case req.Sandbox == "":
		return podapi.Lease{}, errors.New("the request names no HNS namespace: use containerd, with twill and twill-cni from the same release")
	}
	taken := map[netip.Addr]bool{model.SourceVIP(network.Subnet): true}
	for _, e := range endpoints {
		if e.Name == name { // the plugin has lost the first answer
			if err := n.service.DeleteEndpoint(name); err != nil {
				return podapi.Lease{}, fmt.Errorf("delete the earlier endpoint %s: %w", name, err)
			}
			continue
		}
		for _, a := range e.Addresses {
			taken[a.IP] = true
		}
	}
	addr, found := ipam.PickPodAddr([]netip.Prefix{network.Subnet}, n.last, func(a netip.Addr) bool { return taken[a] })
	if !found {
		return podapi.Lease{}, podapi.Refuse(podapi.Full, "every pod address in %v is in use, and a Windows node has one block: remove pods from it, or give it a ClusterCIDR with more perNodeHostBits", network.Subnet)
	}
	n.last = addr
	endpoint, err := n.service.CreateEndpoint(endpointFor(want, network, addr, req))
	if err != nil {
		return podapi.Lease{}, fmt.Errorf("create the endpoint for %v: %w", addr, err)
	}
	if err := n.service.Attach(endpoint.ID, req.Sandbox); err != nil {
		return podapi.Lease{}, errors.Join(fmt.Errorf("add the endpoint to the namespace %s: %w", req.Sandbox, err), n.service.DeleteEndpoint(name))
	}
	return describe(endpoint, network), nil
}

func describe(e hns.Endpoint, network State) podapi.Lease {
	address := podapi.Address{IP: e.Addresses[0].IP, Gateway: model.MeshAddress(network.Subnet), Bits: network.Subnet.Bits()}
	return podapi.Lease{Addresses: []podapi.Address{address}, MTU: model.OverlayMTU, MAC: e.MAC[:]}
}

func (n *Node) check(a podapi.Attachment, endpoints []hns.Endpoint) (podapi.Lease, error) {
	i := slices.IndexFunc(endpoints, func(e hns.Endpoint) bool { return isPod(e) && e.Name == EndpointName(a) })
	switch {
	case i >= 0:
		return describe(endpoints[i], n.state()), nil
	case !n.state().IsUp():
		return podapi.Lease{}, podapi.Refuse(podapi.NotReady, "%v", errNoNetwork)
	}
	return podapi.Lease{}, podapi.Refuse(podapi.Unknown, "container %s has no endpoint for %s: recreate the pod", a.ContainerID, a.IfName)
}

func (n *Node) collect(keep []podapi.Attachment, endpoints []hns.Endpoint) error {
	valid := map[string]bool{}
	for _, a := range keep {
		valid[EndpointName(a)] = true
	}
	for _, e := range endpoints {
		if isPod(e) && !valid[e.Name] {
			if err := n.service.DeleteEndpoint(e.Name); err != nil {
				return fmt.Errorf("delete the endpoint %s: %w", e.Name, err)
			}
		}
	}
	return nil
}
