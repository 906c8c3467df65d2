{{- $self := list . "server" }}
{{- $devices := list "cpu" }}
{{- $resources := deepCopy .Values.resources }}
{{- $tolerations := .Values.tolerations }}
{{- $gpu := eq .Values.device "gpu" }}
{{- if $gpu }}
{{- /* Named devices, since `auto` would fall back to the CPU in a pod that got no GPU. */}}
{{- $devices = list }}
{{- range until (int .Values.gpu.count) }}{{ $devices = append $devices (print "cuda:" .) }}{{ end }}
{{- $_ := set $resources.limits .Values.gpu.resourceName .Values.gpu.count }}
{{- $tolerations = append $tolerations (dict "key" .Values.gpu.resourceName "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "stillvox.name" . }}
  labels: {{- include "stillvox.labels" $self | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  # Time to pull a large image, besides stopping one replica and starting the next.
  progressDeadlineSeconds: {{ add 900 .Values.drain.delaySeconds .Values.drain.timeoutSeconds .Values.startupSeconds }}
  strategy:
    rollingUpdate:
      maxSurge: {{ ternary 1 0 .Values.spareCapacity }}
      maxUnavailable: {{ ternary 0 1 .Values.spareCapacity }}
  selector:
    matchLabels: {{- include "stillvox.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "stillvox.labels" $self | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "stillvox.pod" . | nindent 6 }}
      {{- include "stillvox.spread" $self | nindent 6 }}
      # After the drain the server gives its connections 2 s; the rest is margin.
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds 10 }}
      {{- if and $gpu .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ quote .Values.gpu.runtimeClassName }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson $tolerations }}
      affinity: {{ toJson .Values.affinity }}
      containers:
        - name: server
          image: {{ include "stillvox.image" . | quote }}
          {{- include "stillvox.container" . | nindent 10 }}
          {{- include "stillvox.preStop" . | nindent 10 }}
          args:
            - --listen=0.0.0.0:50051
            - --metrics-listen=0.0.0.0:9464
            - --device={{ join "," $devices }}
            - --memory-budget={{ include "stillvox.bytes" .Values.memory.budget }}
            - --drain-timeout={{ int .Values.drain.timeoutSeconds }}s
            - --max-connection-age={{ int .Values.maxConnectionAgeSeconds }}s
            {{- if .Values.models.claimName }}
            - --models=/models
            {{- end }}
            {{- if .Values.tls.secretName }}
            - --tls-cert=/etc/stillvox/server.crt
            - --tls-key=/etc/stillvox/server.key
            {{- else }}
            - --allow-plaintext
            {{- end }}
            {{- if .Values.tls.clientSecretName }}
            - --tls-client-ca=/etc/stillvox/client-ca.crt
            {{- end }}
            {{- if .Values.auth.secretName }}
            - --token-file=/etc/stillvox/tokens
            {{- else if not .Values.tls.clientSecretName }}
            - --allow-unauthenticated
            {{- end }}
            {{- range $flag, $value := .Values.flags }}
            - {{ printf "--%s=%s" $flag (include "stillvox.text" $value) | quote }}
            {{- end }}
          env: {{ include "stillvox.env" (list . "stillvox.serverEnv" .Values.extraEnv) }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          # The kubelet's own gRPC probe cannot speak TLS.
          {{- $ready := list "stillvox" "health" "--server=127.0.0.1:50051" "--timeout=4" | toJson }}
          startupProbe:
            exec: {command: {{ $ready }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: {{ div (add1 .Values.startupSeconds) 2 }}
          readinessProbe:
            exec: {command: {{ $ready }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          # This takes the scheduler's locks, and answers while the server loads or drains.
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- include "stillvox.credentialsMount" . | nindent 12 }}
            {{- if .Values.models.claimName }}
            - {name: models, mountPath: /models, subPath: {{ quote .Values.models.subPath }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- include "stillvox.credentialsVolume" $self | nindent 8 }}
        {{- with .Values.models.claimName }}
        - name: models
          persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
        {{- end }}
