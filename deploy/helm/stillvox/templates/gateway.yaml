{{- if .Values.gateway.enabled }}
{{- $self := list . "gateway" }}
{{- $gateway := .Values.gateway }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "stillvox.name" . }}-gateway
  labels: {{- include "stillvox.labels" $self | nindent 4 }}
spec:
  replicas: {{ int $gateway.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "stillvox.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "stillvox.labels" $self | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "stillvox.pod" . | nindent 6 }}
      {{- include "stillvox.spread" $self | nindent 6 }}
      # After the drain the gateway takes up to 10 s to return the remaining images; the rest is margin.
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds $gateway.drainSeconds 15 }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson $gateway.nodeSelector }}
      tolerations: {{ toJson $gateway.tolerations }}
      containers:
        - name: gateway
          image: "{{ $gateway.image.repository | default .Values.image.repository }}:{{ coalesce $gateway.image.tag .Values.image.tag .Chart.AppVersion }}"
          {{- include "stillvox.container" . | nindent 10 }}
          {{- include "stillvox.preStop" . | nindent 10 }}
          command: [stillvox-mrd]
          args:
            - --listen=0.0.0.0:9002
            - --max-connections={{ int $gateway.maxConnections }}
            - --connection-memory={{ div (include "stillvox.bytes" $gateway.connectionMemory) 1048576 | max 1 }}
            - --drain-timeout={{ int $gateway.drainSeconds }}
            {{- if not .Values.tls.secretName }}
            - --allow-plaintext
            {{- end }}
            {{- range $name, $value := $gateway.parameters }}
            - {{ printf "--set=%s=%s" $name (include "stillvox.text" $value) | quote }}
            {{- end }}
          env: {{ include "stillvox.env" (list . "stillvox.clientEnv" $gateway.extraEnv) }}
          ports:
            - {name: mrd, containerPort: 9002}
          # No other probe: each would take one of the scanners' connections.
          startupProbe:
            tcpSocket: {port: mrd}
            periodSeconds: 2
            failureThreshold: 30
          resources: {{ toJson $gateway.resources }}
          volumeMounts: {{- include "stillvox.credentialsMount" . | nindent 12 }}
      volumes: {{- include "stillvox.credentialsVolume" $self | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "stillvox.name" . }}-gateway
  labels: {{- include "stillvox.labels" $self | nindent 4 }}
  annotations: {{ toJson $gateway.service.annotations }}
spec:
  type: {{ $gateway.service.type }}
  {{- if ne $gateway.service.type "ClusterIP" }}
  # Keeps the scanner's address for the network policy.
  externalTrafficPolicy: Local
  {{- end }}
  {{- if eq $gateway.service.type "LoadBalancer" }}
  loadBalancerSourceRanges: {{ toJson $gateway.scanners }}
  {{- end }}
  selector: {{- include "stillvox.selector" $self | nindent 4 }}
  ports:
    - {name: mrd, port: 9002, targetPort: mrd}
{{- end }}
