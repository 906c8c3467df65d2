{{/*
The Secrets' keys appear under /etc/stillvox, in one projected volume for each pod. Only a server
gets the server's key and the list of tokens.
*/}}
{{- define "stillvox.credentialsMount" -}}
- {name: credentials, mountPath: /etc/stillvox, readOnly: true}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "stillvox.credentialsVolume" -}}
{{- $tls := (first .).Values.tls -}}
{{- $server := eq (last .) "server" -}}
- name: credentials
  projected:
    defaultMode: 288 # 0440
    sources:
      {{- if and $tls.secretName (not $tls.publicAuthority) }}
      - secret:
          name: {{ quote $tls.secretName }}
          items: [{key: ca.crt, path: server-ca.crt}]
      {{- end }}
      {{- if and $tls.secretName $server }}
      - secret:
          name: {{ quote $tls.secretName }}
          items: [{key: tls.crt, path: server.crt}, {key: tls.key, path: server.key}]
      {{- end }}
      {{- with $tls.clientSecretName }}
      - secret:
          name: {{ quote . }}
          items:
            - {key: ca.crt, path: client-ca.crt}
            - {key: tls.crt, path: client.crt}
            - {key: tls.key, path: client.key}
      {{- end }}
      {{- with (first .).Values.auth.secretName }}
      {{- $key := ternary "tokens" "token" $server }}
      - secret:
          name: {{ quote . }}
          items: [{key: {{ $key }}, path: {{ $key }}}]
      {{- end }}
      {{- if eq (last .) "dicom" }}
      {{- $listen := (first .).Values.dicom.tls }}
      {{- $forward := (first .).Values.dicom.forward.tls }}
      {{- with $listen.secretName }}
      - secret:
          name: {{ quote . }}
          items:
            - {key: tls.crt, path: listen.crt}
            - {key: tls.key, path: listen.key}
            {{- if $listen.clientCertificates }}
            - {key: ca.crt, path: listen-ca.crt}
            {{- end }}
      {{- end }}
      {{- with $forward.secretName }}
      - secret:
          name: {{ quote . }}
          items:
            - {key: ca.crt, path: forward-ca.crt}
            {{- if $forward.clientCertificate }}
            - {key: tls.crt, path: forward.crt}
            - {key: tls.key, path: forward.key}
            {{- end }}
      {{- end }}
      {{- end }}
{{- end }}

{{/* How a client in a pod, a probe included, speaks TLS. */}}
{{- define "stillvox.tlsEnv" -}}
{{- if .Values.tls.secretName }}
- {name: STILLVOX_CLIENT_TLS_SERVER_NAME, value: {{ include "stillvox.serverName" . | quote }}}
{{- if not .Values.tls.publicAuthority }}
- {name: STILLVOX_CLIENT_TLS_CA, value: /etc/stillvox/server-ca.crt}
{{- end }}
{{- end }}
{{- if .Values.tls.clientSecretName }}
- {name: STILLVOX_CLIENT_TLS_CERT, value: /etc/stillvox/client.crt}
- {name: STILLVOX_CLIENT_TLS_KEY, value: /etc/stillvox/client.key}
{{- end }}
{{- end }}

{{/* How the gateway, the DICOM node and the load test reach the replicas. */}}
{{- define "stillvox.clientEnv" -}}
- {name: STILLVOX_SERVER, value: {{ include "stillvox.address" . | quote }}}
{{- include "stillvox.tlsEnv" . }}
{{- if .Values.auth.secretName }}
- {name: STILLVOX_CLIENT_TOKEN_FILE, value: /etc/stillvox/token}
{{- end }}
{{- end }}
