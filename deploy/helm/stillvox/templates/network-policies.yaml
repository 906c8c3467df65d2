{{- if .Values.networkPolicy.enabled }}
{{- $server := list . "server" }}
{{- $gateway := list . "gateway" }}
{{- $dicom := list . "dicom" }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "stillvox.name" . }}-server
  labels: {{- include "stillvox.labels" $server | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "stillvox.selector" $server | nindent 6 }}
  # A server opens no connections, so it has no egress rule.
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 50051}]
      from:
        - podSelector:
            matchLabels: {{- include "stillvox.selector" $gateway | nindent 14 }}
        - podSelector:
            matchLabels: {{- include "stillvox.selector" (list . "load-test") | nindent 14 }}
        - podSelector:
            matchLabels: {{- include "stillvox.selector" $dicom | nindent 14 }}
        {{- range .Values.networkPolicy.clients }}
        - {{ toJson . }}
        {{- end }}
    {{- /* A rule with no peers would admit everyone. */}}
    {{- with .Values.networkPolicy.scrapers }}
    - ports: [{port: 9464}]
      from: {{ toJson . }}
    {{- end }}
{{- if .Values.gateway.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "stillvox.name" . }}-gateway
  labels: {{- include "stillvox.labels" $gateway | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "stillvox.selector" $gateway | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 9002}]
      from:
        {{- range .Values.gateway.scanners }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
  egress:
    - ports: [{port: 50051}]
      to:
        - podSelector:
            matchLabels: {{- include "stillvox.selector" $server | nindent 14 }}
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
{{- end }}
{{- if (.Values.dicom).enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "stillvox.name" . }}-dicom
  labels: {{- include "stillvox.labels" $dicom | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "stillvox.selector" $dicom | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 11112}]
      from:
        {{- range include "stillvox.callerRanges" . | fromJsonArray }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - ports: [{port: 9464}]
      from: {{ toJson . }}
    {{- end }}
  egress:
    - ports: [{port: 50051}]
      to:
        - podSelector:
            matchLabels: {{- include "stillvox.selector" $server | nindent 14 }}
    - ports: [{port: {{ int .Values.dicom.forward.port }}}]
      {{- with .Values.dicom.forward.peers }}
      to: {{ toJson . }}
      {{- end }}
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
{{- end }}
{{- end }}
