{{/* These take a list of the root context and the component: registry, valkey, holder or workers. */}}

{{- define "modelexpress.name" -}}
{{ printf "%s-%s" (first .).Release.Name (last .) | quote }}
{{- end }}

{{- define "modelexpress.selector" -}}
app.kubernetes.io/name: modelexpress-{{ last . }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- end }}

{{- define "modelexpress.metadata" -}}
name: {{ include "modelexpress.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "modelexpress.selector" . | nindent 2 }}
{{- end }}

{{- define "modelexpress.pod" -}}
{{- $values := (first .).Values -}}
# A Service named mx-something would otherwise add MX_ variables.
enableServiceLinks: false
securityContext: {{ toJson $values.podSecurityContext }}
{{- with $values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ if kindIs "map" . }}{{ quote .name }}{{ else }}{{ quote . }}{{ end }}
  {{- end }}
{{- end }}
{{- range $field, $value := pick (get $values (last .)) "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* These take the root context. */}}

{{- define "modelexpress.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{- define "modelexpress.secret" -}}
{{ .Values.auth.existingSecret | default .Release.Name | quote }}
{{- end }}

{{- define "modelexpress.workerNamespaces" -}}
{{ .Values.workers.namespaces | default (list .Release.Namespace) | uniq | toJson }}
{{- end }}

{{/* The value of the label `fleet`, which keeps the metrics of two releases apart. */}}
{{- define "modelexpress.fleet" -}}
{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end }}

{{/* Takes a value for a container's environment or arguments, in which the kubelet expands $(NAME) and $$. */}}
{{- define "modelexpress.text" -}}
{{ kindIs "string" . | ternary . (toJson .) | replace "$" "$$" | toJson }}
{{- end }}
