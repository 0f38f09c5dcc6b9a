{{- if eq .Values.store.type "valkey" }}
{{- $self := list . "valkey" }}
# One pod and no disk: the state is soft, and workers publish it again within seconds.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "modelexpress.metadata" $self | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}  # Two at once would split the registry's replicas.
  selector:
    matchLabels:
      {{- include "modelexpress.selector" $self | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "modelexpress.selector" $self | nindent 8 }}
      annotations: {{ .Values.valkey.podAnnotations | default dict | toJson }}
    spec:
      {{- include "modelexpress.pod" $self | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: valkey
          image: {{ quote .Values.valkey.image }}
          command: [valkey-server]
          args:
            - --save
            - ""
            - --maxmemory
            - {{ quote .Values.valkey.maxMemory }}
            - --maxmemory-policy
            - noeviction
            - --requirepass
            - $(VALKEY_PASSWORD)
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "modelexpress.secret" . }}, key: valkey-password}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 1
          livenessProbe:
            tcpSocket: {port: valkey}
          resources: {{ toJson .Values.valkey.resources }}
          securityContext:
            {{- include "modelexpress.containerSecurity" . | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "modelexpress.metadata" $self | nindent 2 }}
spec:
  selector:
    {{- include "modelexpress.selector" $self | nindent 4 }}
  ports:
    - {name: valkey, port: 6379}
{{- end }}
