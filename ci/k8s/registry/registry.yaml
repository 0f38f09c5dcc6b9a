apiVersion: apps/v1
kind: Deployment
metadata:
  name: modelexpress-registry
  labels: {app.kubernetes.io/part-of: modelexpress}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: modelexpress-registry}
  template:
    metadata:
      labels: {app.kubernetes.io/name: modelexpress-registry}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9401"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: modelexpress-registry}
      containers:
        - name: registry
          image: localhost/modelexpress-registry:1.0.0
          command: [modelexpress, serve]
          args: [--host, 0.0.0.0, --port, "8001"]
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: modelexpress, key: valkey-password}
            - {name: MX_METADATA_BACKEND, value: redis}
            - {name: REDIS_URL, value: "redis://:$(VALKEY_PASSWORD)@modelexpress-valkey:6379"}
            - {name: MX_AUTH_TOKEN_PATH, value: /run/secrets/modelexpress/token}
            - {name: MX_METRICS_PORT, value: "9401"}
            # For `kubectl exec ... modelexpress sources`.
            - {name: MX_SERVER_ADDRESS, value: "modelexpress-registry:8001"}
          ports:
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 9401}
          startupProbe:
            grpc: {port: 8001, service: liveness}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            grpc: {port: 8001, service: liveness}
            timeoutSeconds: 5
          readinessProbe:
            grpc: {port: 8001}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /run/secrets/modelexpress, readOnly: true}
      volumes:
        - name: token
          secret:
            secretName: modelexpress
            defaultMode: 0440
            items: [{key: token, path: token}]
---
apiVersion: v1
kind: Service
metadata:
  name: modelexpress-registry
spec:
  selector: {app.kubernetes.io/name: modelexpress-registry}
  ports:
    - {name: grpc, port: 8001}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: modelexpress-registry
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: modelexpress-registry}
