apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: modelexpress-valkey
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: modelexpress-valkey}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: modelexpress-registry}
      ports: [{port: 6379}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: modelexpress-registry
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: modelexpress-registry}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {modelexpress/worker: "true"}
        - podSelector:
            matchLabels: {app.kubernetes.io/name: modelexpress-registry}
      ports: [{port: 8001}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 9401}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: modelexpress-workers
spec:
  podSelector:
    matchLabels: {modelexpress/worker: "true"}
  policyTypes: [Ingress]
  ingress:
    # Any port: ours are ephemeral, and so are those between the nodes of one replica.
    - from:
        - podSelector:
            matchLabels: {modelexpress/worker: "true"}
    - ports: [{port: 8000}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 9402}]
