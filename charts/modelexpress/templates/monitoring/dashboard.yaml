{{- if and .Values.monitoring.enabled .Values.monitoring.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "modelexpress.name" (list . "dashboard") }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson .Values.monitoring.dashboard.labels }}
data:
  modelexpress.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
