{{- if (.Values.dicom).enabled }}
{{- $self := list . "dicom" }}
{{- $dicom := .Values.dicom }}
{{- $forward := $dicom.forward }}
{{- $name := print (include "stillvox.name" .) "-dicom" }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  labels: {{- include "stillvox.labels" $self | nindent 4 }}
  annotations:
    # It may hold instances that have been acknowledged.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $dicom.spool.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ toJson $dicom.spool.size }}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "stillvox.labels" $self | nindent 4 }}
spec:
  # All of a series must reach one spool, and a spool has one node at a time.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "stillvox.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "stillvox.labels" $self | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "stillvox.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $dicom.drainSeconds 10 }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson $dicom.nodeSelector }}
      tolerations: {{ toJson $dicom.tolerations }}
      containers:
        - name: dicom
          image: {{ include "stillvox.image" . | quote }}
          {{- include "stillvox.container" . | nindent 10 }}
          command: [stillvox-dicom]
          args:
            - --listen=0.0.0.0:11112
            - --metrics-listen=0.0.0.0:9464
            - {{ printf "--forward=%s@%s:%d" $forward.aeTitle $forward.host (int $forward.port) | quote }}
            - {{ print "--ae-title=" $dicom.aeTitle | quote }}
            # The node must own its folder, and the volume's root belongs to root.
            - --spool=/spool/node
            # The other half is for results.
            - --max-spool={{ div (include "stillvox.bytes" $dicom.spool.size) 2097152 | max 1 }}
            - --series-memory={{ div (include "stillvox.bytes" $dicom.seriesMemory) 1048576 | max 512 }}
            - --drain-timeout={{ int $dicom.drainSeconds }}
            {{- range $flag, $values := dict "allow" $dicom.callers "take" $dicom.take "skip" $dicom.skip }}
            {{- range $values }}
            - {{ printf "--%s=%s" $flag . | quote }}
            {{- end }}
            {{- end }}
            {{- if $dicom.tls.secretName }}
            - --listen-cert=/etc/stillvox/listen.crt
            - --listen-key=/etc/stillvox/listen.key
            {{- end }}
            {{- if $dicom.tls.clientCertificates }}
            - --listen-client-ca=/etc/stillvox/listen-ca.crt
            {{- end }}
            {{- if $forward.tls.secretName }}
            - --forward-ca=/etc/stillvox/forward-ca.crt
            {{- end }}
            {{- if $forward.tls.clientCertificate }}
            - --forward-cert=/etc/stillvox/forward.crt
            - --forward-key=/etc/stillvox/forward.key
            {{- end }}
            {{- if not (and .Values.tls.secretName $dicom.tls.secretName $forward.tls.secretName) }}
            - --allow-plaintext
            {{- end }}
            {{- range $flag, $value := $dicom.flags }}
            - {{ printf "--%s=%s" $flag (include "stillvox.text" $value) | quote }}
            {{- end }}
          env: {{ include "stillvox.env" (list . "stillvox.clientEnv" $dicom.extraEnv) }}
          ports:
            - {name: dicom, containerPort: 11112}
            - {name: metrics, containerPort: 9464}
          # The node takes instances while the server or the destination is down, so neither counts.
          startupProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $dicom.resources }}
          volumeMounts:
            - {name: spool, mountPath: /spool}
            {{- include "stillvox.credentialsMount" . | nindent 12 }}
      volumes:
        - name: spool
          persistentVolumeClaim: {claimName: {{ $name }}}
        {{- include "stillvox.credentialsVolume" $self | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "stillvox.labels" $self | nindent 4 }}
  annotations: {{ toJson $dicom.service.annotations }}
spec:
  type: {{ $dicom.service.type }}
  {{- if ne $dicom.service.type "ClusterIP" }}
  # Keeps the caller's address for the allow-list and the network policy.
  externalTrafficPolicy: Local
  {{- end }}
  {{- if eq $dicom.service.type "LoadBalancer" }}
  loadBalancerSourceRanges: {{ include "stillvox.callerRanges" . }}
  {{- end }}
  selector: {{- include "stillvox.selector" $self | nindent 4 }}
  ports:
    - {name: dicom, port: 11112, targetPort: dicom}
{{- end }}
