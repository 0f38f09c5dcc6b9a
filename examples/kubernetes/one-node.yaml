# DeepSeek-V3 in FP8, about 690 GB, on eight GPUs of 141 GB. docs/fleet.md explains the times.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: deepseek
spec:
  replicas: 4
  progressDeadlineSeconds: 4200
  strategy:
    # This needs no spare GPUs. The replicas that stay are the sources of those that start.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  selector:
    matchLabels: {app.kubernetes.io/name: deepseek}
  template:
    metadata:
      labels: {app.kubernetes.io/name: deepseek, modelexpress/worker: "true"}
    spec:
      serviceAccountName: inference
      # Otherwise a Service named vllm sets VLLM_PORT to a URL, which stops vLLM.
      enableServiceLinks: false
      # Enough for readers to finish, and then for requests to.
      terminationGracePeriodSeconds: 240
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        # Otherwise each mount may touch every file, and the files no longer prove their revision.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: vllm
          image: registry.example.com/modelexpress-vllm:1.0.0
          command: [vllm, serve]
          args:
            - deepseek-ai/DeepSeek-V3
            - --revision=main  # Name a commit, or a push to the Hub splits the fleet.
            - --load-format=modelexpress
            - --tensor-parallel-size=8
            - --enable-expert-parallel
            - --distributed-timeout-seconds=3600
            - --cpu-distributed-timeout-seconds=3600
            - --shutdown-timeout=60
            - --port=8000
          env:
            - {name: MX_SERVER_ADDRESS, value: "modelexpress-registry.modelexpress:8001"}
            - {name: MX_AUTH_TOKEN_PATH, value: /run/secrets/modelexpress/token}
            - {name: MX_METRICS_PORT, value: "9402"}
            - {name: MX_RDMA_NIC_PIN, value: auto}
            # Kubernetes 1.35 and newer copy this label from the node. Older ones leave the zone empty.
            - name: ZONE
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}
            - {name: MX_TOPOLOGY, value: zone=$(ZONE)}
            - {name: VLLM_ENGINE_READY_TIMEOUT_S, value: "3600"}
            - {name: HF_HUB_CACHE, value: /models}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: huggingface, key: token, optional: true}
            # The image has no such user, and torch asks for its name.
            - {name: USER, value: vllm}
            - {name: HOME, value: /home/vllm}
          ports:
            - {name: http, containerPort: 8000}
            - {name: mx-metrics, containerPort: 9402}
          lifecycle:
            preStop:
              exec: {command: [modelexpress, drain, --timeout=120]}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 780
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "32", memory: 256Gi}
            # The RDMA resource's name depends on the cluster's device plugin. Without one, peers use TCP.
            limits: {nvidia.com/gpu: 8, rdma/ib: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /run/secrets/modelexpress, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: home, mountPath: /home/vllm}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: token
          secret:
            secretName: modelexpress
            items: [{key: token, path: token}]
        - name: models
          persistentVolumeClaim: {claimName: models}
        - name: home
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: deepseek
spec:
  selector: {app.kubernetes.io/name: deepseek}
  ports:
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: deepseek
spec:
  maxUnavailable: 5%
  selector:
    matchLabels: {app.kubernetes.io/name: deepseek}
