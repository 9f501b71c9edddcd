{{/*
"twill manifest" renders these templates too, with only the functions in
internal/kube/manifest/functions.go.
*/}}

{{/* twill.labels takes a component. */}}
{{- define "twill.labels" -}}
app.kubernetes.io/name: twill
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* twill.pod is what the specs of the Linux servers and agents share. */}}
{{- define "twill.pod" }}
  {{- include "twill.podOn" (dict "os" "linux" "Values" .Values) }}
{{- end }}

{{/* twill.podOn takes os and Values. */}}
{{- define "twill.podOn" -}}
# Neither the pod network nor cluster DNS exists before twill does.
hostNetwork: true
dnsPolicy: Default
# twill would read a Service's TWILL_* variables as flags.
enableServiceLinks: false
nodeSelector:
  kubernetes.io/os: {{ .os }}
tolerations:
  - operator: Exists
{{- include "twill.pullSecrets" . }}
{{- end }}

{{- define "twill.pullSecrets" }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* twill.bootstrapVolume is all that an agent needs in order to join. */}}
{{- define "twill.bootstrapVolume" -}}
- name: bootstrap
  projected:
    sources:
      - serviceAccountToken: {path: token, audience: twill, expirationSeconds: 3600}
      # The servers create this. It is not optional, so the kubelet waits for it.
      - configMap:
          name: twill-servers
          items:
            - {key: servers.json, path: servers.json}
{{- end }}

{{/* twill.container is what servers and agents share. It takes image and resources, and may take program and dataDir. */}}
{{- define "twill.container" -}}
{{- $program := .program | default "/usr/bin/twill" }}
{{- $dataDir := "" }}
{{- with .dataDir }}
  {{- $dataDir = print ", " (include "twill.argument" (print "--data-dir=" .)) }}
{{- end -}}
image: {{ quote .image }}
imagePullPolicy: IfNotPresent
env:
  - name: NODE_NAME
    valueFrom:
      fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}
{{- with .dataDir }}
  # For the commands of "kubectl exec".
  - {name: TWILL_DATA_DIR, value: {{ include "twill.argument" . }}}
{{- end }}
{{- with .resources }}
resources: {{ toJson . }}
{{- end }}
terminationMessagePolicy: FallbackToLogsOnError
# Each probe starts a process, so only this one is frequent. It never gives up,
# because a restart cures no outage, and liveness is not probed until it passes.
startupProbe:
  exec:
    command: [{{ $program }}, probe, ready{{ $dataDir }}]
  periodSeconds: 2
  timeoutSeconds: 10
  failureThreshold: 1000000000
readinessProbe:
  exec:
    command: [{{ $program }}, probe, ready{{ $dataDir }}]
  periodSeconds: 30
  timeoutSeconds: 10
  failureThreshold: 2
livenessProbe:
  exec:
    command: [{{ $program }}, probe, live{{ $dataDir }}]
  periodSeconds: 60
  timeoutSeconds: 10
  failureThreshold: 3
{{- end }}
