# DeepSeek-V3 in FP8, about 690 GB, on two nodes with eight GPUs of 80 GB each. docs/fleet.md explains the times.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: deepseek-wide
spec:
  replicas: 4
  rolloutStrategy:
    type: RollingUpdate
    # The groups that stay are the sources of those that start. More than one at a time needs the
    # feature gate MaxUnavailableStatefulSet.
    rollingUpdateConfiguration: {maxSurge: 0, maxUnavailable: 1}
  # The leader is ready only once the whole group has loaded, so the others cannot wait for that.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels: {app.kubernetes.io/name: deepseek-wide, modelexpress/worker: "true"}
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
              - --pipeline-parallel-size=2
              - --enable-expert-parallel
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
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
              - name: VLLM_HOST_IP
                valueFrom:
                  fieldRef: {fieldPath: status.podIP}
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
    # The same as the leader, but with no HTTP server and so no probes. Make any change in both.
    workerTemplate:
      metadata:
        labels: {app.kubernetes.io/name: deepseek-wide, modelexpress/worker: "true"}
      spec:
        serviceAccountName: inference
        enableServiceLinks: false
        terminationGracePeriodSeconds: 240
        securityContext:
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: vllm
            image: registry.example.com/modelexpress-vllm:1.0.0
            command: [vllm, serve]
            args:
              - deepseek-ai/DeepSeek-V3
              - --revision=main
              - --load-format=modelexpress
              - --tensor-parallel-size=8
              - --pipeline-parallel-size=2
              - --enable-expert-parallel
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --distributed-timeout-seconds=3600
              - --cpu-distributed-timeout-seconds=3600
              - --shutdown-timeout=60
              - --headless
            env:
              - {name: MX_SERVER_ADDRESS, value: "modelexpress-registry.modelexpress:8001"}
              - {name: MX_AUTH_TOKEN_PATH, value: /run/secrets/modelexpress/token}
              - {name: MX_METRICS_PORT, value: "9402"}
              - {name: MX_RDMA_NIC_PIN, value: auto}
              - name: ZONE
                valueFrom:
                  fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}
              - {name: MX_TOPOLOGY, value: zone=$(ZONE)}
              - {name: VLLM_ENGINE_READY_TIMEOUT_S, value: "3600"}
              - name: VLLM_HOST_IP
                valueFrom:
                  fieldRef: {fieldPath: status.podIP}
              - {name: HF_HUB_CACHE, value: /models}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: huggingface, key: token, optional: true}
              - {name: USER, value: vllm}
              - {name: HOME, value: /home/vllm}
            ports:
              - {name: mx-metrics, containerPort: 9402}
            lifecycle:
              preStop:
                exec: {command: [modelexpress, drain, --timeout=120]}
            resources:
              requests: {cpu: "32", memory: 256Gi}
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
# The LeaderWorkerSet makes a headless Service with its own name, so this one needs another.
apiVersion: v1
kind: Service
metadata:
  name: deepseek-wide-api
spec:
  selector: {app.kubernetes.io/name: deepseek-wide, leaderworkerset.sigs.k8s.io/worker-index: "0"}
  ports:
    - {name: http, port: 8000}
---
# Evicting either pod restarts its group, so this covers both. It lets 5% of the pods go, or up to 10% of the groups.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: deepseek-wide
spec:
  maxUnavailable: 5%
  selector:
    matchLabels: {app.kubernetes.io/name: deepseek-wide}
