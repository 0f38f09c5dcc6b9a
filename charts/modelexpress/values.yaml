image:
  # Required. Build it from ci/docker/registry.Dockerfile.
  repository: ""
  # The chart's appVersion if empty. It may end in @sha256:...
  tag: ""
  pullPolicy: IfNotPresent
# Secrets, as `- NAME` or `- name: NAME`, for the registry's image and Valkey's.
imagePullSecrets: []

auth:
  # A Secret of yours with the keys `token` and, for the chart's Valkey, `valkey-password` (letters and digits).
  # Otherwise the chart makes one. Argo CD and `helm template` need this, since they cannot read that one back.
  existingSecret: ""
  # ServiceAccounts, as namespace:name, whose tokens the registry accepts too.
  serviceAccounts: []
  # The audience of those tokens.
  audience: modelexpress

tls:
  # A Secret with ca.crt, tls.crt and tls.key. Naming one turns TLS on.
  existingSecret: ""
  # Whether callers must show a certificate.
  mutual: true

registry:
  replicas: 2
  # Use "::" on a cluster with only IPv6.
  host: 0.0.0.0
  # A process uses one core at most. Add replicas for more.
  resources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 2Gi}
  downloads:
    # A claim for the models that `modelexpress download` fetches. With several replicas it must be ReadWriteMany.
    existingClaim: ""
    # A Secret with a Hub token under the key `token`. Every worker can then get what that token may read.
    hubTokenSecret: ""
  # More settings, such as MX_LOG_LEVEL: debug.
  env: {}
  # For other files, such as the authority of a store's certificate.
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

holder:
  # The models to keep, as the engines name them. With none, there is no holder.
  models: []
  # With none, every node that fits the selector gets a holder. Otherwise each of these zones gets one.
  zones: []
  # A node's folder, on its local disk. Mount it at the same path in the engines, which then read it directly.
  hostPath: /var/lib/modelexpress
  # A zone's volume.
  volume: {size: 2Ti, storageClassName: ""}
  # Such as 1500Gi. By default, all that leaves 20% of the disk free.
  maxBytes: ""
  # Whether to keep the newest refit of each run too.
  versions: false
  # The kernel counts cached files against a memory limit, so a limit makes targets wait for the disk.
  resources:
    requests: {cpu: "2", memory: 512Mi}
  env: {}
  podAnnotations: {}
  nodeSelector: {}
  # GPU nodes usually have this taint.
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  affinity: {}
  priorityClassName: ""

store:
  # valkey: the chart's own. external: yours. memory: none, with one registry replica.
  type: valkey
  # For an external store, its URL, or else a Secret that has the URL under the key `url`.
  url: ""
  existingSecret: ""

valkey:
  image: valkey/valkey:9.1
  # Keep it below the memory limit.
  maxMemory: 768mb
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# For all of the chart's pods. On OpenShift, set the three ids to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}

# Workers are the pods with the label modelexpress/worker: "true".
workers:
  # Where they run, if not in the release's namespace. These must exist.
  namespaces: []

networkPolicy:
  enabled: true
  # The engines' own ports. Only other workers and the registry's pods reach a worker on the rest.
  servingPorts: [8000]
  # Who may reach those, as a NetworkPolicy's `from`. Empty means anyone.
  servingFrom: []
  # Where Prometheus runs.
  monitoringNamespace: monitoring

monitoring:
  # A ServiceMonitor for the registry, a PodMonitor for workers, and what follows. It needs the Prometheus Operator.
  enabled: false
  # The labels by which your Prometheus selects monitors and rules, such as release: kube-prometheus-stack.
  labels: {}
  alerts:
    enabled: true
    # A load that lasts longer raises an alert. Keep it below the workers' start limits.
    slowLoadMinutes: 45
    # More pods than this reading storage within an hour raise an alert. Allow for all the pods of two replicas.
    storagePodsPerHour: 4
  dashboard:
    enabled: true
    # The labels by which Grafana's sidecar finds the ConfigMap.
    labels: {grafana_dashboard: "1"}
