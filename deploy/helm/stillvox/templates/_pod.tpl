{{/* What every pod and every container has: the restricted Pod Security profile, and more. */}}
{{- define "stillvox.pod" -}}
automountServiceAccountToken: false
# The programs read STILLVOX_* variables, and service links would add some.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "stillvox.container" -}}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "stillvox.preStop" -}}
{{- with .Values.drain.delaySeconds -}}
lifecycle:
  preStop:
    sleep: {seconds: {{ int . }}}
{{- end }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "stillvox.spread" -}}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "stillvox.selector" . | nindent 8 }}
{{- end }}

{{/* Takes (list $ TEMPLATE EXTRA): the template's variables, less those that EXTRA sets, and EXTRA. */}}
{{- define "stillvox.env" -}}
{{- $extra := last . | default list -}}
{{- $replaced := dict -}}
{{- range $extra }}{{ $_ := set $replaced .name true }}{{ end -}}
{{- $own := list -}}
{{- range include (index . 1) (first .) | fromYamlArray }}
{{- if not (hasKey $replaced .name) }}{{ $own = append $own . }}{{ end }}
{{- end -}}
{{- concat $own $extra | toJson -}}
{{- end }}

{{- define "stillvox.serverEnv" -}}
# Otherwise libtorch starts a thread for every core of the node.
- name: OMP_NUM_THREADS
  valueFrom:
    resourceFieldRef: {resource: requests.cpu, divisor: "1"}
{{- if eq .Values.device "gpu" }}
- {name: CUDA_CACHE_PATH, value: /tmp/cuda}
{{- end }}
{{- include "stillvox.tlsEnv" . }}
{{- end }}
