package diagnose

// The codes of a running twill's faults.
const (
	HostUnfit            Code = "host-unfit"
	PortInUse            Code = "port-in-use"
	NoNetwork            Code = "no-network"
	AgentIsHung          Code = "agent-hung"
	AgentIsStopped       Code = "agent-stopped"
	ClockWrong           Code = "clock-wrong"
	DuplicateIdentity    Code = "duplicate-identity"
	DuplicateAddress     Code = "duplicate-address"
	RangeOverlapsLAN     Code = "range-overlaps-lan"
	ConntrackFull        Code = "conntrack-full"
	ServerUnresolved     Code = "server-unresolved"
	ProxyFailing         Code = "proxy-failing"
	ServerDown           Code = "server-down"
	ServerPortClosed     Code = "server-port-closed"
	ServerForeign        Code = "server-foreign"
	NoServerAnswers      Code = "no-server-answers"
	StoreFailing         Code = "store-failing"
	RangeFull            Code = "range-full"
	NoSession            Code = "no-session"
	NotJoined            Code = "not-joined"
	NodeOffline          Code = "node-offline"
	HostSetupFailed      Code = "host-setup-failed"
	OverrideUnmatched    Code = "override-unmatched"
	OutputDropped        Code = "output-dropped"
	ForwardDropped       Code = "forward-dropped"
	InputDropped         Code = "input-dropped"
	CNIInFront           Code = "cni-config-in-front"
	CNIMissing           Code = "cni-missing"
	PodsCannotStart      Code = "pods-cannot-start"
	PolicyFailing        Code = "policy-failing"
	ServerUDPClosed      Code = "server-udp-closed"
	UDPBlocked           Code = "udp-blocked"
	NoCarrier            Code = "no-carrier"
	PeerDown             Code = "peer-down"
	PeerDropsTraffic     Code = "peer-drops-traffic"
	MTUBlackHole         Code = "mtu-black-hole"
	VXLANDropped         Code = "vxlan-dropped"
	APIServerSick        Code = "apiserver-sick"
	BalancerFailing      Code = "balancer-failing"
	ServiceUnreachable   Code = "service-unreachable"
	DNSFailing           Code = "dns-failing"
	KubeProxyMasquerades Code = "kube-proxy-masquerades"
	StrayPods            Code = "stray-pods"
	HostContested        Code = "host-contested"
	DiskFailing          Code = "disk-failing"
	SettingIgnored       Code = "setting-ignored"
	HardNAT              Code = "hard-nat"
	NoDirectPath         Code = "no-direct-path"
)

// kind is what all faults of one code have in common.
type kind struct {
	code Code
	// summary has a place for the nodes. cure is for a fault that brings none of its own.
	summary, cure string
	// explains are its symptoms on the nodes that it concerns, and explainsAnywhere those on any.
	explains, explainsAnywhere []Code
}

var (
	ofPods     = []Code{ServiceUnreachable, DNSFailing}
	ofTraffic  = append([]Code{PeerDown, PeerDropsTraffic, NoDirectPath, APIServerSick}, ofPods...)
	ofSession  = []Code{NoSession, NotJoined, NodeOffline, PeerDown, PodsCannotStart}
	ofUnderlay = append([]Code{ServerUnresolved, ServerDown, ServerPortClosed, UDPBlocked, VXLANDropped, MTUBlackHole, NoSession, NotJoined, NodeOffline}, ofTraffic...)
	ofAgent    = []Code{AgentIsStopped, NotJoined}
	ofDNSPods  = []Code{DNSFailing}
	// bySilence are the faults that only a want of answers shows.
	bySilence = []Code{
		ServerDown, ServerPortClosed, ForwardDropped, InputDropped, ServerUDPClosed, UDPBlocked, PeerDown, PeerDropsTraffic,
		MTUBlackHole, VXLANDropped, ServiceUnreachable, DNSFailing, NoDirectPath,
	}
)

// kinds has the most fundamental first, and a cause before all that it explains.
var kinds = []kind{
	{code: HostUnfit, summary: "twill cannot run on %s", cure: "Do as the evidence says, and start twill.", explains: ofAgent},
	{code: PortInUse, summary: "Another program has twill's UDP port on %s", explains: ofAgent},
	{code: NoNetwork, summary: "No link or route leads to the server from %s", cure: "Bring up the network: see 'ip address' and 'ip route'.", explains: ofUnderlay},
	{code: AgentIsHung, summary: "twill runs on %s, but does not answer", cure: "Send it SIGQUIT, which logs where it hangs, and start it again."},
	{
		code: AgentIsStopped, summary: "twill is not running on %s",
		cure: "Start 'twill agent' or 'twill server' again, or its pod. If it ends at once, as on a node that has been deleted, the last line of its log says why.",
	},
	{code: ClockWrong, summary: "The clock is wrong on %s", cure: "Set it, and keep it set: 'timedatectl set-ntp true', or 'w32tm /resync' on Windows.", explains: ofSession},
	{
		code: DuplicateIdentity, summary: "Two machines run as %s", explains: ofUnderlay,
		cure: "One is a copy of the other's disk. On the copy, stop twill, run 'twill uninstall', and join with a token under another --node-name.",
	},
	{code: DuplicateAddress, summary: "Two machines have the same address: see %s", explains: ofUnderlay},
	{
		code: RangeOverlapsLAN, summary: "A range of the cluster overlaps a network of %s", explains: ofUnderlay,
		cure: "Renumber that network. Or, for a pod range, add one that overlaps nothing with 'twill apply -f', and retire this one with 'twill delete clustercidr NAME'.",
	},
	{
		code: ConntrackFull, summary: "The kernel's table of connections is full on %s", explains: append([]Code{ForwardDropped, InputDropped}, ofUnderlay...),
		cure: "Raise net.netfilter.nf_conntrack_max, or kube-proxy's conntrack.maxPerCore, which sets it.",
	},
	{code: ServerUnresolved, summary: "The server's name does not resolve on %s", cure: "Correct the name in --server, its DNS record, or /etc/resolv.conf.", explains: ofSession},
	{
		code: ProxyFailing, summary: "A proxy does not pass connections to the server on from %s", explains: ofSession,
		cure: "For an HTTP proxy, check HTTPS_PROXY and NO_PROXY. For a reverse proxy, check that the server behind it runs, and that it passes WebSockets.",
	},
	{code: ServerDown, summary: "The server on %s takes no connections", explains: []Code{NodeOffline, PeerDown}, explainsAnywhere: []Code{StoreFailing}},
	{code: ServerPortClosed, summary: "The server's TCP port cannot be reached from %s", explains: ofSession},
	{
		code: ServerForeign, summary: "What answers %s at the server's address is not this cluster's server", explains: ofSession,
		cure: "Correct the host and port in --server, or use a token of that server. A reverse proxy must pass WebSockets.",
	},
	{
		code: NoServerAnswers, summary: "No twill server answers through Kubernetes",
		cure: "Read 'kubectl -n twill-system describe daemonset twill-server' and 'kubectl -n twill-system logs daemonset/twill-server'. " +
			"Where twill runs on the hosts, give a server --kubeconfig, and run 'twill doctor' there.",
	},
	{
		code: StoreFailing, summary: "The servers' store is in trouble, as seen from %s", explainsAnywhere: []Code{NoSession, NotJoined},
		cure: "Run 'twill get servers'. Start those that are down, open TCP port 7352 between them, or remove a lost one with 'twill delete server NAME'.",
	},
	{
		code: RangeFull, summary: "No pod address is left for %s", explains: []Code{NoSession, NotJoined},
		cure: "Add a ClusterCIDR that matches the nodes, with 'twill apply -f' or 'kubectl apply -f'. 'twill get clustercidrs' shows how full each is.",
	},
	{code: NoSession, summary: "No server gives a session to %s", cure: "Do as the evidence says. The server's log has its side.", explains: []Code{NotJoined, PodsCannotStart}},
	{
		code: NotJoined, summary: "twill has not joined a cluster on %s",
		cure: "Run 'twill agent --server https://HOST:7350 --token TOKEN'. If that ends at once, its one line says why. If twill runs with another --data-dir, give that.",
	},
	{
		code: NodeOffline, summary: "The server has no session with %s", explains: []Code{PeerDown, PeerDropsTraffic, NoDirectPath, APIServerSick}, explainsAnywhere: ofDNSPods,
		cure: "Run 'twill doctor' there. If the machine is gone for good, run 'twill delete node NAME' or 'kubectl delete node NAME'.",
	},
	{
		code: HostSetupFailed, summary: "twill cannot set up the network of %s", cure: "Do as the evidence says. twill tries again every second.",
		explains: append([]Code{ForwardDropped, InputDropped, PodsCannotStart}, ofTraffic...),
	},
	{
		code: OverrideUnmatched, summary: "An override matches no usable link on %s", explains: ofTraffic,
		cure: "Correct or remove --node-ip, --iface, --iface-regex or --iface-can-reach, or bring that link back.",
	},
	{code: OutputDropped, summary: "A firewall's OUTPUT chain drops what %s sends into the cluster", explains: []Code{ForwardDropped, InputDropped, PeerDropsTraffic, APIServerSick}},
	{code: ForwardDropped, summary: "A firewall's FORWARD chain drops pods' packets on %s", explains: ofPods, explainsAnywhere: ofDNSPods},
	{code: InputDropped, summary: "A firewall's INPUT chain drops what pods send to %s", explains: append([]Code{PeerDropsTraffic}, ofPods...)},
	{code: CNIInFront, summary: "Another network's CNI config comes before twill's on %s"},
	{code: CNIMissing, summary: "twill's CNI files have gone from %s", cure: "Restart twill, which installs them, and stop whatever has removed them."},
	{code: PodsCannotStart, summary: "Pods cannot start on %s", cure: "Do as the evidence says."},
	{code: PolicyFailing, summary: "NetworkPolicy and hostPorts are not in force on %s", cure: "Do as the evidence says."},
	{code: ServerUDPClosed, summary: "The server's UDP port is blocked on %s", explainsAnywhere: []Code{UDPBlocked, NoDirectPath}},
	{code: UDPBlocked, summary: "UDP is blocked at %s, so traffic takes the slow way over TLS", explains: []Code{NoDirectPath}},
	{
		code: NoCarrier, summary: "No Linux node carries the traffic of %s", explains: ofTraffic,
		cure: "Run a Linux node on the same network, and give the servers --trust with that network.",
	},
	{
		code: PeerDown, summary: "No path leads to %s", explains: []Code{PeerDropsTraffic, APIServerSick}, explainsAnywhere: ofDNSPods,
		cure: "Check that the machine is up, and run 'twill doctor' there.",
	},
	{
		code: PeerDropsTraffic, summary: "Probes reach %s, but no packet crosses the tunnel", explainsAnywhere: ofDNSPods,
		cure: "Run 'twill doctor' at both ends. Their firewalls must accept the links twill*, and a firewall between them WireGuard.",
	},
	{code: MTUBlackHole, summary: "An MTU black hole drops large packets, with no ICMP, on the way from %s"},
	{code: VXLANDropped, summary: "VXLAN is dropped on the trusted network of %s"},
	{
		code: APIServerSick, summary: "An API server is not ready, as seen from %s", explains: append([]Code{BalancerFailing}, ofPods...),
		cure: "On its host, run 'kubectl get --raw /readyz?verbose' and read its log. If it has gone for good, take it out of --apiserver.",
	},
	{code: BalancerFailing, summary: "The balancer for the API servers is impaired on %s", cure: "Do as the evidence says."},
	{
		code: ServiceUnreachable, summary: "Pods cannot reach Services on %s", explains: ofDNSPods,
		cure: "Start kube-proxy there, or read its log: 'kubectl -n kube-system logs -l k8s-app=kube-proxy'.",
	},
	{
		code: DNSFailing, summary: "Cluster DNS does not answer pods on %s",
		cure: "Check its pods: 'kubectl -n kube-system get pods -o wide -l k8s-app=kube-dns', and their log.",
	},
	{
		code: KubeProxyMasquerades, summary: "kube-proxy masquerades the Service traffic of a pod range on %s",
		cure: "Give kube-proxy '--detect-local-mode=InterfaceNamePrefix --pod-interface-name-prefix=twp', which holds for every range.",
	},
	{code: StrayPods, summary: "Some pods on %s have addresses that other nodes cannot reach", cure: "Recreate those pods."},
	{
		code: HostContested, summary: "Another program keeps undoing twill's settings on %s",
		cure: "Tell it to leave the links twill* and twp*, the routing table 7350 and the nftables tables twill* alone. For systemd-networkd: ManageForeignRoutingPolicyRules=no.",
	},
	{code: DiskFailing, summary: "twill cannot save its state on %s", cure: "Free space in the data directory, or make it writable."},
	{code: SettingIgnored, summary: "A setting has no effect on %s", cure: "Do as the evidence says."},
	{code: HardNAT, summary: "A hard NAT is in front of %s, so direct paths come late or never", explains: []Code{NoDirectPath}},
	{code: NoDirectPath, summary: "Traffic is relayed, as no direct path works for %s"},
}

// Codes lists them all, the most fundamental first.
func Codes() []Code {
	codes := make([]Code, len(kinds))
	for i, k := range kinds {
		codes[i] = k.code
	}
	return codes
}
