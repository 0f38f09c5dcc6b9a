# One pod and no disk: the state is soft, and workers publish it again within seconds.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: modelexpress-valkey
spec:
  replicas: 1
  strategy: {type: Recreate}  # Two at once would split the registry's replicas.
  selector:
    matchLabels: {app.kubernetes.io/name: modelexpress-valkey}
  template:
    metadata:
      labels: {app.kubernetes.io/name: modelexpress-valkey}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:9.1
          command: [valkey-server]
          args: [--save, "", --maxmemory, 768mb, --maxmemory-policy, noeviction, --requirepass, $(VALKEY_PASSWORD)]
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: modelexpress, key: valkey-password}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 1
          livenessProbe:
            tcpSocket: {port: valkey}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: modelexpress-valkey
spec:
  selector: {app.kubernetes.io/name: modelexpress-valkey}
  ports:
    - {name: valkey, port: 6379}
