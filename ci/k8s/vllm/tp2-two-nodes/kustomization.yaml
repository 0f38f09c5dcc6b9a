# A replica is two pods, so scale it by copying this folder and not with `replicas`. It has the same id as tp2.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -tp2-two-nodes
labels:
  - pairs: {modelexpress/layout: tp2-two-nodes}
    includeSelectors: true
commonAnnotations:
  modelexpress/expected-expert-parallel-size: "1"
  modelexpress/expected-shards: "2"
resources:
  - head
  - follower
  - rendezvous.yaml
patches:
  - path: nodes.yaml
    target: {kind: Deployment}
  - target: {kind: Deployment}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --tensor-parallel-size=2}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --nnodes=2}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--master-addr=rendezvous-$(ROLE)-$(LAYOUT)"}
