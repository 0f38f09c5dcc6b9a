{{- $self := list . "registry" }}
{{- $registry := .Values.registry }}
{{- $store := .Values.store }}
{{- $downloads := $registry.downloads | default dict }}
{{- $tls := .Values.tls.existingSecret }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "modelexpress.metadata" $self | nindent 2 }}
spec:
  replicas: {{ int $registry.replicas }}
  strategy:
    type: RollingUpdate
    {{- if eq $store.type "memory" }}
    # Two at once would each know a part of the fleet.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "modelexpress.selector" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "modelexpress.selector" $self | nindent 8 }}
      {{- /* The checksum restarts the pods when the URL in the Secret changes. */}}
      annotations: {{ merge (dict "checksum/store" (sha256sum ($store.url | default ""))) ($registry.podAnnotations | default dict) | toJson }}
    spec:
      {{- include "modelexpress.pod" $self | nindent 6 }}
      serviceAccountName: {{ include "modelexpress.name" $self }}
      automountServiceAccountToken: {{ not (empty .Values.auth.serviceAccounts) }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "modelexpress.selector" $self | nindent 14 }}
      containers:
        - name: registry
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [modelexpress, serve]
          args: [--host, {{ quote $registry.host }}, --port, "8001"]
          env:
            - {name: MX_AUTH_TOKEN_PATH, value: /run/secrets/modelexpress/token}
            - {name: MX_METRICS_PORT, value: "9401"}
            # For `kubectl exec ... modelexpress sources`.
            - {name: MX_SERVER_ADDRESS, value: "{{ .Release.Name }}-registry:8001"}
            {{- if eq $store.type "valkey" }}
            - {name: MX_METADATA_BACKEND, value: redis}
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "modelexpress.secret" . }}, key: valkey-password}
            - {name: REDIS_URL, value: "redis://:$(VALKEY_PASSWORD)@{{ .Release.Name }}-valkey:6379"}
            {{- else if eq $store.type "external" }}
            - {name: MX_METADATA_BACKEND, value: redis}
            - name: REDIS_URL
              valueFrom:
                secretKeyRef:
                  name: {{ $store.existingSecret | default (printf "%s-store" .Release.Name) | quote }}
                  key: url
            {{- end }}
            {{- with .Values.auth.serviceAccounts }}
            - {name: MX_SERVICE_ACCOUNTS, value: {{ include "modelexpress.text" (join "," .) }}}
            - {name: MX_TOKEN_AUDIENCE, value: {{ include "modelexpress.text" $.Values.auth.audience }}}
            {{- end }}
            {{- if $tls }}
            - {name: MX_TLS_DIR, value: /run/secrets/modelexpress-tls}
            - {name: MX_TLS_MUTUAL, value: {{ quote .Values.tls.mutual }}}
            {{- end }}
            {{- if $downloads.existingClaim }}
            - {name: MX_CACHE_DIRECTORY, value: /models}
            - {name: HF_HOME, value: /models/.home}
            {{- end }}
            {{- with $downloads.hubTokenSecret }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: token}
            {{- end }}
            {{- range $name, $value := $registry.env }}
            - {name: {{ quote $name }}, value: {{ include "modelexpress.text" $value }}}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 9401}
          {{- /* The kubelet's gRPC probes do not speak TLS. `liveness` stays healthy while the store is down. */}}
          {{- $open := "tcpSocket: {port: grpc}" }}
          {{- $alive := empty $tls | ternary "grpc: {port: 8001, service: liveness}" $open }}
          startupProbe:
            {{ $alive }}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            {{ $alive }}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            {{ empty $tls | ternary "grpc: {port: 8001}" $open }}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{ toJson $registry.resources }}
          securityContext:
            {{- include "modelexpress.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: token, mountPath: /run/secrets/modelexpress, readOnly: true}
            {{- if $tls }}
            - {name: tls, mountPath: /run/secrets/modelexpress-tls, readOnly: true}
            {{- end }}
            {{- if $downloads.existingClaim }}
            - {name: downloads, mountPath: /models}
            {{- end }}
            {{- range $registry.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: token
          secret:
            secretName: {{ include "modelexpress.secret" . }}
            items: [{key: token, path: token}]
        {{- if $tls }}
        - name: tls
          secret: {secretName: {{ quote $tls }}}
        {{- end }}
        {{- with $downloads.existingClaim }}
        - name: downloads
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
        {{- range $registry.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "modelexpress.metadata" $self | nindent 2 }}
spec:
  selector:
    {{- include "modelexpress.selector" $self | nindent 4 }}
  ports:
    - {name: grpc, port: 8001}
    - {name: metrics, port: 9401}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "modelexpress.metadata" $self | nindent 2 }}
spec:
  maxUnavailable: 1
  # No replica is ready while the store is down, and that must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "modelexpress.selector" $self | nindent 6 }}
