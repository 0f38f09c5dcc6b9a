{{- $holder := .Values.holder | default dict }}
{{- if $holder.models }}
{{- $self := list . "holder" }}
{{- $tls := .Values.tls.existingSecret }}
{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
{{- $folder := clean $holder.hostPath }}
{{- /* The empty zone stands for the DaemonSet. */}}
{{- range $zone := $holder.zones | default (list "") }}
{{- $placed := deepCopy $.Values }}
{{- if $zone }}
{{- $_ := set $placed.holder "nodeSelector" (merge (dict "topology.kubernetes.io/zone" $zone) ($holder.nodeSelector | default dict)) }}
{{- end }}
---
apiVersion: apps/v1
{{- if $zone }}
kind: StatefulSet
metadata:
  {{- /* A zone's name may be too long for a pod's labels, or hold other characters. */}}
  name: {{ printf "%s-holder-%s" ($.Release.Name | trunc 36) (sha256sum (print $.Release.Name "/" $zone) | trunc 8) | quote }}
  namespace: {{ quote $.Release.Namespace }}
  labels:
    {{- include "modelexpress.selector" $self | nindent 4 }}
    modelexpress/zone: {{ quote $zone }}
spec:
  replicas: 1
  serviceName: {{ include "modelexpress.name" $self }}
  volumeClaimTemplates:
    - metadata: {name: held}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ quote $holder.volume.size }}}
        {{- with $holder.volume.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
{{- else }}
kind: DaemonSet
metadata:
  {{- include "modelexpress.metadata" $self | nindent 2 }}
spec:
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 10%}
{{- end }}
  selector:
    matchLabels:
      {{- include "modelexpress.selector" $self | nindent 6 }}
      modelexpress/zone: {{ quote $zone }}
  template:
    metadata:
      labels:
        {{- include "modelexpress.selector" $self | nindent 8 }}
        modelexpress/zone: {{ quote $zone }}
      annotations: {{ $holder.podAnnotations | default dict | toJson }}
    spec:
      {{- include "modelexpress.pod" (list (dict "Values" $placed) "holder") | nindent 6 }}
      automountServiceAccountToken: false
      {{- with and (not $zone) $.Values.podSecurityContext.runAsUser }}
      # The kubelet makes a node's folder for root.
      initContainers:
        - name: own-the-folder
          image: {{ $image }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [chown, {{ int . | quote }}, {{ quote $folder }}]
          securityContext:
            runAsUser: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: held, mountPath: {{ quote $folder }}}
      {{- end }}
      containers:
        - name: holder
          image: {{ $image }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [modelexpress, hold]
          args:
            - {{ print "--dir=" $folder | quote }}
            {{- with $holder.maxBytes }}
            - {{ kindIs "string" . | ternary . (int64 .) | print "--max-bytes=" | quote }}
            {{- end }}
            {{- if $holder.versions }}
            - --versions
            {{- end }}
            - --
            {{- range $holder.models }}
            - {{ include "modelexpress.text" . }}
            {{- end }}
          env:
            - {name: MX_SERVER_ADDRESS, value: "{{ $.Release.Name }}-registry:8001"}
            - {name: MX_AUTH_TOKEN_PATH, value: /run/secrets/modelexpress/token}
            - {name: MX_METRICS_PORT, value: "9402"}
            {{- if $zone }}
            - {name: MX_TOPOLOGY, value: {{ print "zone=" $zone | quote }}}
            {{- else }}
            # Kubernetes 1.35 and newer copy this label from the node.
            - name: ZONE
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}
            - {name: MX_TOPOLOGY, value: zone=$(ZONE)}
            {{- end }}
            {{- if $tls }}
            - {name: MX_TLS_DIR, value: /run/secrets/modelexpress-tls}
            - {name: MX_TLS_MUTUAL, value: {{ quote $.Values.tls.mutual }}}
            {{- end }}
            {{- range $name, $value := $holder.env }}
            - {name: {{ quote $name }}, value: {{ include "modelexpress.text" $value }}}
            {{- end }}
          ports:
            - {name: mx-metrics, containerPort: 9402}
          resources: {{ toJson $holder.resources }}
          securityContext:
            {{- include "modelexpress.containerSecurity" $ | nindent 12 }}
          volumeMounts:
            - {name: held, mountPath: {{ quote $folder }}}
            - {name: token, mountPath: /run/secrets/modelexpress, readOnly: true}
            {{- if $tls }}
            - {name: tls, mountPath: /run/secrets/modelexpress-tls, readOnly: true}
            {{- end }}
      volumes:
        {{- if not $zone }}
        - name: held
          hostPath: {path: {{ quote $folder }}, type: DirectoryOrCreate}
        {{- end }}
        - name: token
          secret:
            secretName: {{ include "modelexpress.secret" $ }}
            items: [{key: token, path: token}]
        {{- if $tls }}
        - name: tls
          secret: {secretName: {{ quote $tls }}}
        {{- end }}
{{- end }}
{{- end }}
