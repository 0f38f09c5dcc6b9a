{{- define "modelexpress.fromFleet" -}}
- namespaceSelector:
    matchExpressions:
      - {key: kubernetes.io/metadata.name, operator: In, values: {{ include "modelexpress.workerNamespaces" . }}}
  podSelector:
    matchLabels: {modelexpress/worker: "true"}
# Commands such as `sources` run in the registry's pods, and call workers too.
- namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
  podSelector:
    matchLabels:
      {{- include "modelexpress.selector" (list . "registry") | nindent 6 }}
{{- if (.Values.holder | default dict).models }}
- namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
  podSelector:
    matchLabels:
      {{- include "modelexpress.selector" (list . "holder") | nindent 6 }}
{{- end }}
{{- end }}

{{- define "modelexpress.fromPrometheus" -}}
- namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: {{ quote .Values.networkPolicy.monitoringNamespace }}}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "modelexpress.metadata" (list . "registry") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "modelexpress.selector" (list . "registry") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- include "modelexpress.fromFleet" . | nindent 8 }}
      ports: [{port: 8001}]
    - from:
        {{- include "modelexpress.fromPrometheus" . | nindent 8 }}
      ports: [{port: 9401}]
{{- if eq .Values.store.type "valkey" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "modelexpress.metadata" (list . "valkey") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "modelexpress.selector" (list . "valkey") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "modelexpress.selector" (list . "registry") | nindent 14 }}
      ports: [{port: 6379}]
{{- end }}
{{- if (.Values.holder | default dict).models }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "modelexpress.metadata" (list . "holder") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "modelexpress.selector" (list . "holder") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- include "modelexpress.fromFleet" . | nindent 8 }}
    - from:
        {{- include "modelexpress.fromPrometheus" . | nindent 8 }}
      ports: [{port: 9402}]
{{- end }}
{{- range include "modelexpress.workerNamespaces" . | fromJsonArray }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "modelexpress.name" (list $ "workers") }}
  namespace: {{ quote . }}
spec:
  podSelector:
    matchLabels: {modelexpress/worker: "true"}
  policyTypes: [Ingress]
  ingress:
    # Any port: ours are ephemeral, and so are those between the nodes of one replica.
    - from:
        {{- include "modelexpress.fromFleet" $ | nindent 8 }}
    - from:
        {{- include "modelexpress.fromPrometheus" $ | nindent 8 }}
      ports:
        - port: 9402
        # An engine's own metrics are on its serving port.
        {{- range $.Values.networkPolicy.servingPorts }}
        - port: {{ int . }}
        {{- end }}
    {{- /* A rule with no ports would open them all. */}}
    {{- with $.Values.networkPolicy.servingPorts }}
    - ports:
        {{- range . }}
        - port: {{ int . }}
        {{- end }}
      {{- with $.Values.networkPolicy.servingFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
