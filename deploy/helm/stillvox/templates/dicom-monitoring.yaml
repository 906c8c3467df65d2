{{- if and (.Values.dicom).enabled .Values.monitoring.enabled }}
{{- $self := list . "dicom" }}
{{- $scraped := list . "dicom-metrics" }}
{{- $name := print (include "stillvox.name" .) "-dicom" }}
{{- $operated := include "stillvox.labels" $self | fromYaml | merge (dict) .Values.monitoring.labels | toJson }}
# Apart from the callers' Service, which may be a load balancer.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-mon
  labels: {{- include "stillvox.labels" $scraped | nindent 4 }}
spec:
  selector: {{- include "stillvox.selector" $self | nindent 4 }}
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ $operated }}
spec:
  selector:
    matchLabels: {{- include "stillvox.selector" $scraped | nindent 6 }}
  endpoints:
    - port: metrics
      path: /metrics
      interval: {{ int .Values.monitoring.intervalSeconds }}s
      relabelings:
        - {action: replace, targetLabel: namespace, replacement: {{ quote .Release.Namespace }}}
        - {action: replace, targetLabel: job, replacement: {{ $name }}}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
{{- if .Values.monitoring.alerts.enabled }}
{{- $match := printf "namespace=%q, job=%q" .Release.Namespace $name }}
{{- $labels := printf "namespace: %q, job: %q" .Release.Namespace $name }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ $operated }}
spec:
  groups:
    - name: stillvox-dicom
      rules:
        - alert: StillvoxDicomDown
          expr: absent(up{ {{- $match -}} } == 1)
          for: 5m
          labels: {severity: critical, {{ $labels }}}
          annotations:
            summary: The DICOM node does not run, or cannot be scraped.
            description: Read its log, and check its volume and networkPolicy.scrapers.

        - alert: StillvoxDicomSpoolFull
          expr: increase(stillvox_dicom_instances_total{ {{- $match }}, outcome="no_room"}[15m]) > 0
          labels: {severity: critical, {{ $labels }}}
          annotations:
            summary: The DICOM node refuses instances for lack of room.
            description: If series are not leaving, its log says why. Otherwise raise dicom.spool.size.

        - alert: StillvoxDicomStuck
          expr: stillvox_dicom_longest_wait_seconds{ {{- $match -}} } > {{ .Values.dicom.stuckSeconds | int }}
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: Series wait long in the DICOM node.
            description: "The oldest has waited {{ "{{ $value | humanizeDuration }}" }} at the stage `{{ "{{ $labels.stage }}" }}`. The node's log says what the server or the destination answers."

        - alert: StillvoxDicomSeriesHeld
          expr: stillvox_dicom_held_series{ {{- $match -}} } > 0
          for: 15m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: A series is incomplete, damaged, or fails in the server.
            description: It gets no result, and is deleted after its hold time. The node's log gives the cause; send the series again whole.
{{- end }}
{{- end }}
