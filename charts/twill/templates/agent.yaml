{{- if .Values.network }}
{{- /* Each folder is mounted at its own path, because the plugin on the host is told where the socket is. */}}
{{- $folders := dict }}
{{- $paths := list }}
{{- range $flag := list "data-dir" "cni-conf-dir" "cni-bin-dir" "wg-socket-dir" }}
  {{- $path := include "twill.text" (index $.Values.agent.flags $flag) | clean }}
  {{- if not (isAbs $path) }}
    {{- fail (printf "--%s names a folder on every node: give its whole path, starting with /" $flag) }}
  {{- else if has $path (list "/" "/usr" "/usr/bin") }}
    {{- fail (printf "--%s cannot be %s, which would hide the image's programs: choose another folder" $flag $path) }}
  {{- else if not (has $path $paths) }}
    {{- $paths = append $paths $path }}
    {{- $_ := set $folders $flag (include "twill.quote" $path) }}
  {{- end }}
{{- end }}
{{- /* flannel's leases, which may outlast the flag for it. */}}
{{- if not (has "/var/lib/cni/networks" $paths) }}
  {{- $_ := set $folders "host-local" "/var/lib/cni/networks" }}
{{- end }}
# This account has no rights. Its tokens only prove which node a pod is on.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: twill-agent
  namespace: {{ quote .Values.namespace }}
  labels:
    {{- include "twill.labels" "agent" | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: twill-agent
  namespace: {{ quote .Values.namespace }}
  labels:
    {{- include "twill.labels" "agent" | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "twill.labels" "agent" | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: {{ toJson .Values.agent.maxUnavailable }}}
  template:
    metadata:
      labels:
        {{- include "twill.labels" "agent" | nindent 8 }}
      {{- include "twill.scrapeAnnotations" .Values.agent.flags }}
    spec:
      serviceAccountName: twill-agent
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      {{- include "twill.pod" . | nindent 6 }}
      containers:
        - name: agent
          args:
            - agent
            - --bootstrap-dir=/var/run/secrets/twill.dev
            - --node-name=$(NODE_NAME)
            {{- include "twill.flags" .Values.agent.flags | trim | nindent 12 }}
          {{- include "twill.metricsPorts" .Values.agent.flags }}
          {{- include "twill.container" (dict "image" .Values.image "resources" .Values.agent.resources "dataDir" (index .Values.agent.flags "data-dir")) | nindent 10 }}
          securityContext:
            # It writes /proc/sys and opens /dev/net/tun.
            privileged: true
          volumeMounts:
            - {name: bootstrap, mountPath: /var/run/secrets/twill.dev, readOnly: true}
            {{- range $name, $path := $folders }}
            - {name: {{ $name }}, mountPath: {{ $path }}}
            {{- end }}
      volumes:
        {{- include "twill.bootstrapVolume" . | nindent 8 }}
        {{- range $name, $path := $folders }}
        - name: {{ $name }}
          hostPath: {path: {{ $path }}, type: DirectoryOrCreate}
        {{- end }}
{{- end }}
