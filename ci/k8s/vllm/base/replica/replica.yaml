apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
  labels: {app.kubernetes.io/part-of: modelexpress}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm, modelexpress/worker: "true"}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9402"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: localhost/modelexpress-vllm:1.0.0
          command: [vllm, serve]
          args: [openai-community/gpt2, --load-format=modelexpress, --port=8000]
          env:
            - {name: MX_SERVER_ADDRESS, value: "modelexpress-registry:8001"}
            - {name: MX_AUTH_TOKEN_PATH, value: /run/secrets/modelexpress/token}
            - {name: MX_METRICS_PORT, value: "9402"}
            - {name: MX_RDMA_NIC_PIN, value: auto}
            # The image has no such user, and torch asks for its name.
            - {name: USER, value: vllm}
            - {name: HOME, value: /home/vllm}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9402}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "4", memory: 16Gi}
            # The RDMA resource's name depends on the cluster's device plugin.
            limits: {nvidia.com/gpu: 1, rdma/ib: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /run/secrets/modelexpress, readOnly: true}
            - {name: home, mountPath: /home/vllm}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: token
          secret:
            secretName: modelexpress
            defaultMode: 0440
            items: [{key: token, path: token}]
        - name: home
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app.kubernetes.io/name: vllm}
  ports:
    - {name: http, port: 8000}
