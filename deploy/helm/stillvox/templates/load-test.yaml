{{- if .Values.loadTest.enabled }}
{{- $self := list . "load-test" }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "stillvox.name" . }}-load-test
  labels: {{- include "stillvox.labels" $self | nindent 4 }}
  annotations:
    helm.sh/hook: test
spec:
  backoffLimit: 0
  # Time to pull a large image, and for the last jobs to finish.
  activeDeadlineSeconds: {{ add .Values.loadTest.durationSeconds 1800 }}
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels: {{- include "stillvox.labels" $self | nindent 8 }}
    spec:
      {{- include "stillvox.pod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: load-test
          image: {{ include "stillvox.image" . | quote }}
          {{- include "stillvox.container" . | nindent 10 }}
          command: [stillvox-load]
          args:
            - --clients={{ int .Values.loadTest.clients }}
            - --duration={{ int .Values.loadTest.durationSeconds }}
            # As other clients do, so that replicas can come and go during the test.
            - --max-attempts=30
            {{- range .Values.loadTest.jobs }}
            - {{ print "--job=" . | quote }}
            {{- end }}
          env: {{ include "stillvox.env" (list . "stillvox.clientEnv" .Values.loadTest.extraEnv) }}
          resources: {{ toJson .Values.loadTest.resources }}
          volumeMounts: {{- include "stillvox.credentialsMount" . | nindent 12 }}
      volumes: {{- include "stillvox.credentialsVolume" $self | nindent 8 }}
{{- end }}
