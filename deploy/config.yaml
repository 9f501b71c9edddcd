# Settings for twill-server.service or twill-agent.service, and for the commands that ask them.
# Each key is a flag: see 'twill server --help' and 'twill agent --help'. After a change, restart the unit.
# Only root should be able to read this file, as it may hold a token.

# The first server needs nothing, unless none of its links has its public address.
#advertise: [203.0.113.7]

# Its ranges must be those of Kubernetes. The pods' is fixed at the first start.
#cluster-cidr: 10.42.0.0/16
#service-cidr: 10.43.0.0/16

# A cluster for a server to follow. The file need not exist yet.
#kubeconfig: /etc/rancher/k3s/k3s.yaml

# An agent needs a server, and the text of /var/lib/twill/token there. A further server
# needs that of /var/lib/twill/server-token. Once it has joined, the token can go.
#server: https://203.0.113.7:7350
#token: TW1...

# On any node. The name is by default the host's, and must be that of its Node.
#node-name: home
#node-label: {site: home}
#metrics-address: 127.0.0.1:7355
#log-level: info
