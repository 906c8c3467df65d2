{{/* Renders nothing. Refuses values that cannot work together; the schema judges each alone. */}}
{{- $v := .Values }}
{{- $faults := list }}

{{- if not (regexMatch "^[a-z][-a-z0-9]*$" .Release.Name) }}
{{- $faults = append $faults (printf "the release name %q cannot name a Service; start it with a letter and use no dots" .Release.Name) }}
{{- end }}

{{- if not $v.image.repository }}
{{- $faults = append $faults "image.repository is empty; build the Dockerfile, push the image and name it here" }}
{{- end }}

{{- $needed := add (include "stillvox.bytes" $v.memory.budget) (include "stillvox.bytes" $v.memory.reserve) }}
{{- if gt $needed (include "stillvox.bytes" $v.resources.limits.memory | int64) }}
{{- $faults = append $faults (printf "memory.budget (%v) plus memory.reserve (%v) is above resources.limits.memory (%v), so a full server would be killed; lower the budget or raise the limit" $v.memory.budget $v.memory.reserve $v.resources.limits.memory) }}
{{- end }}

{{- $containers := dict "resources" $v.resources "gateway.resources" $v.gateway.resources "loadTest.resources" $v.loadTest.resources }}
{{- with $v.dicom }}{{ $_ := set $containers "dicom.resources" .resources }}{{ end }}
{{- range $name, $resources := $containers }}
{{- $request := $resources.requests.memory | default 0 }}
{{- if gt (include "stillvox.bytes" $request | int64) (include "stillvox.bytes" $resources.limits.memory | int64) }}
{{- $faults = append $faults (printf "%s.requests.memory (%v) is above its limit (%v)" $name $request $resources.limits.memory) }}
{{- end }}
{{- with $resources.limits.cpu }}
{{- if gt (include "stillvox.cores" $resources.requests.cpu | float64) (include "stillvox.cores" . | float64) }}
{{- $faults = append $faults (printf "%s.requests.cpu (%v) is above its limit (%v)" $name $resources.requests.cpu .) }}
{{- end }}
{{- end }}
{{- end }}

{{- if not (or $v.tls.secretName $v.tls.allowPlaintext) }}
{{- $faults = append $faults "images would travel unencrypted; set tls.secretName, or accept that with tls.allowPlaintext" }}
{{- end }}
{{- if not (or $v.auth.secretName $v.tls.clientSecretName $v.auth.allowUnauthenticated) }}
{{- $faults = append $faults "anyone could send jobs; set auth.secretName or tls.clientSecretName, or accept that with auth.allowUnauthenticated" }}
{{- end }}
{{- if and $v.tls.clientSecretName (not $v.tls.secretName) }}
{{- $faults = append $faults "tls.clientSecretName needs tls.secretName: client certificates are part of TLS" }}
{{- end }}
{{- if and $v.tls.publicAuthority (not $v.tls.serverName) }}
{{- $faults = append $faults "tls.publicAuthority needs tls.serverName: no public authority signs a name inside a cluster" }}
{{- end }}

{{- if and $v.models.subPath (not $v.models.claimName) }}
{{- $faults = append $faults "models.subPath needs models.claimName" }}
{{- end }}

{{- if and $v.monitoring.enabled $v.networkPolicy.enabled (not $v.networkPolicy.scrapers) }}
{{- $faults = append $faults "monitoring is on, but networkPolicy.scrapers is empty, so Prometheus could not reach the replicas" }}
{{- end }}
{{- with $v.autoscaling }}
{{- if and .enabled (not $v.monitoring.enabled) }}
{{- $faults = append $faults "autoscaling needs monitoring.enabled: it scales on what Prometheus scrapes" }}
{{- end }}
{{- if and .enabled (not .prometheusAddress) }}
{{- $faults = append $faults "autoscaling needs autoscaling.prometheusAddress" }}
{{- end }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- $faults = append $faults (printf "autoscaling.minReplicas (%v) is above autoscaling.maxReplicas (%v)" .minReplicas .maxReplicas) }}
{{- end }}
{{- end }}

{{- if $v.gateway.enabled }}
{{- with $v.gateway }}
{{- if not .scanners }}
{{- $faults = append $faults "gateway.scanners is empty; MRD has no authentication, so list the address ranges that may connect" }}
{{- end }}
{{- if not (or $v.networkPolicy.enabled (eq .service.type "LoadBalancer")) }}
{{- $faults = append $faults "nothing would enforce gateway.scanners; set networkPolicy.enabled, or gateway.service.type to LoadBalancer" }}
{{- end }}
{{- $each := include "stillvox.bytes" .connectionMemory }}
{{- if gt (add (mul .maxConnections $each) (include "stillvox.bytes" "512Mi")) (include "stillvox.bytes" .resources.limits.memory | int64) }}
{{- $faults = append $faults (printf "gateway.maxConnections (%v) times gateway.connectionMemory (%v), plus 512Mi, is above gateway.resources.limits.memory (%v)" .maxConnections .connectionMemory .resources.limits.memory) }}
{{- end }}
{{- end }}
{{- end }}

{{- if ($v.dicom).enabled }}
{{- with $v.dicom }}
{{- if not .callers }}
{{- $faults = append $faults "dicom.callers is empty; list who may connect, each as AE@ADDRESS/BITS" }}
{{- end }}
{{- if not (and .forward.aeTitle .forward.host) }}
{{- $faults = append $faults "results have nowhere to go; set dicom.forward.aeTitle, host and port" }}
{{- end }}
{{- if not (or .allowPlaintext (and .tls.secretName .forward.tls.secretName)) }}
{{- $faults = append $faults "patient data would travel unencrypted; set dicom.tls.secretName and dicom.forward.tls.secretName, or accept that with dicom.allowPlaintext" }}
{{- end }}
{{- if and .tls.clientCertificates (not .tls.secretName) }}
{{- $faults = append $faults "dicom.tls.clientCertificates needs dicom.tls.secretName" }}
{{- end }}
{{- if and .forward.tls.clientCertificate (not .forward.tls.secretName) }}
{{- $faults = append $faults "dicom.forward.tls.clientCertificate needs dicom.forward.tls.secretName" }}
{{- end }}
{{- if gt (add (include "stillvox.bytes" .seriesMemory) (include "stillvox.bytes" "1Gi")) (include "stillvox.bytes" .resources.limits.memory | int64) }}
{{- $faults = append $faults (printf "dicom.seriesMemory (%v) plus 1Gi is above dicom.resources.limits.memory (%v)" .seriesMemory .resources.limits.memory) }}
{{- end }}
{{- end }}
{{- end }}

{{- if $faults }}
{{- fail (print "\n- " (join "\n- " $faults)) }}
{{- end }}
