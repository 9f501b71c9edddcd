apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: twillnodes.twill.dev
spec:
  group: twill.dev
  scope: Cluster
  names:
    kind: TwillNode
    listKind: TwillNodeList
    plural: twillnodes
    singular: twillnode
    shortNames: [tn]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Ready, type: boolean, jsonPath: .status.ready}
        - {name: NAT, type: string, jsonPath: .status.nat}
        - {name: Endpoint, type: string, jsonPath: .status.endpoint}
        - {name: Blocks, type: string, jsonPath: .status.blocks}
        - {name: Direct, type: integer, jsonPath: .status.direct}
        - {name: Relayed, type: integer, jsonPath: .status.relayed}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Down, type: integer, jsonPath: .status.down, priority: 1}
        - {name: Engine, type: string, jsonPath: .status.engine, priority: 1}
        - {name: Version, type: string, jsonPath: .status.version, priority: 1}
        - {name: Migration, type: string, jsonPath: .status.migration.stage, priority: 1}
        - {name: Problem, type: string, jsonPath: ".status.problems[0]", priority: 1}
      schema:
        openAPIV3Schema:
          description: How a Node fares in twill's network. twill's servers write it, and changing it changes nothing.
          type: object
          properties:
            status:
              type: object
              properties:
                server:
                  description: The server that wrote this.
                  type: string
                connected:
                  description: Whether the agent has had a session in the last 30 seconds.
                  type: boolean
                ready:
                  description: Whether pods can start.
                  type: boolean
                version:
                  type: string
                engine:
                  description: Whose WireGuard it uses, kernel or userspace.
                  type: string
                nat:
                  description: none, easy (one public port for all destinations) or hard (one for each).
                  type: string
                endpoint:
                  description: Its public address and port or, if it has none, where it was last seen.
                  type: string
                addresses:
                  description: Its mesh addresses.
                  type: array
                  items: {type: string}
                blocks:
                  description: The prefixes that its pods have addresses from.
                  type: array
                  items: {type: string}
                carried:
                  description: Its InternalIPs to which the kubelet's port goes over the mesh.
                  type: array
                  items: {type: string}
                direct:
                  description: Peers with traffic and a direct or unencrypted path.
                  type: integer
                relayed:
                  description: Peers with traffic through a relay.
                  type: integer
                down:
                  description: Peers with traffic and no path.
                  type: integer
                migration:
                  description: How far it has come from flannel.
                  type: object
                  properties:
                    stage:
                      description: standby, switched or finished.
                      type: string
                    flannelPods:
                      description: The pods that are still on flannel's bridge.
                      type: integer
                problems:
                  description: What keeps it from working fully, each with its cure.
                  type: array
                  items: {type: string}
