{{- if not .Values.auth.existingSecret }}
{{- $present := (lookup "v1" "Secret" .Release.Namespace .Release.Name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "modelexpress.secret" . }}
  namespace: {{ quote .Release.Namespace }}
  # Workers mount it, and they outlive the release.
  annotations: {helm.sh/resource-policy: keep}
type: Opaque
data:
  {{- range list "token" "valkey-password" }}
  {{ . }}: {{ get $present . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
{{- with .Values.store.url }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "modelexpress.metadata" (list $ "store") | nindent 2 }}
type: Opaque
data:
  url: {{ b64enc . | quote }}
{{- end }}
