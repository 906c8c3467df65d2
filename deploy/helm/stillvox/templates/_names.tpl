{{/* Leaves room for the longest suffix, "-load-test". */}}
{{- define "stillvox.name" -}}
{{- $name := contains "stillvox" .Release.Name | ternary .Release.Name (print .Release.Name "-stillvox") -}}
{{- $name | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{/* Takes (list $ COMPONENT), as does the next. */}}
{{- define "stillvox.selector" -}}
app.kubernetes.io/name: stillvox
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "stillvox.labels" -}}
{{ include "stillvox.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "stillvox.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* The address that resolves to every ready replica. */}}
{{- define "stillvox.address" -}}
{{ include "stillvox.name" . }}-headless.{{ .Release.Namespace }}.svc:50051
{{- end }}

{{- define "stillvox.serverName" -}}
{{ .Values.tls.serverName | default (printf "%s.%s.svc" (include "stillvox.name" .) .Release.Namespace) }}
{{- end }}

{{/* The address ranges of the DICOM node's callers, as a JSON list. */}}
{{- define "stillvox.callerRanges" -}}
{{- $ranges := list -}}
{{- range .Values.dicom.callers }}{{ $ranges = append $ranges (splitList "@" . | last) }}{{ end -}}
{{- uniq $ranges | toJson -}}
{{- end }}
