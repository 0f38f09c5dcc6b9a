{{- $self := list . "registry" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "modelexpress.metadata" $self | nindent 2 }}
automountServiceAccountToken: false
{{- if .Values.auth.serviceAccounts }}
{{- /* These two belong to no namespace, so their name holds the release's. */}}
{{- $name := printf "modelexpress:%s:%s" .Release.Namespace .Release.Name | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "modelexpress.name" $self }}
    namespace: {{ quote .Release.Namespace }}
{{- end }}
