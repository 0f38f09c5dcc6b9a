{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "modelexpress.name" (list . "registry") }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ .Values.monitoring.labels | default dict | toJson }}
spec:
  selector:
    matchLabels:
      {{- include "modelexpress.selector" (list . "registry") | nindent 6 }}
  endpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: fleet, replacement: {{ include "modelexpress.fleet" . | quote }}}
---
# Workers are found as pods, since those that run no HTTP server belong to no Service.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "modelexpress.name" (list . "workers") }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ .Values.monitoring.labels | default dict | toJson }}
spec:
  namespaceSelector:
    matchNames: {{ include "modelexpress.workerNamespaces" . }}
  selector:
    matchLabels: {modelexpress/worker: "true"}
  podMetricsEndpoints:
    - port: mx-metrics
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: fleet, replacement: {{ include "modelexpress.fleet" . | quote }}}
{{- if (.Values.holder | default dict).models }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "modelexpress.name" (list . "holder") }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ .Values.monitoring.labels | default dict | toJson }}
spec:
  selector:
    matchLabels:
      {{- include "modelexpress.selector" (list . "holder") | nindent 6 }}
  podMetricsEndpoints:
    - port: mx-metrics
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: fleet, replacement: {{ include "modelexpress.fleet" . | quote }}}
{{- end }}
{{- end }}
