# Tensor parallelism: each rank holds half of every layer.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -tp2
labels:
  - pairs: {modelexpress/layout: tp2}
    includeSelectors: true
commonAnnotations:
  modelexpress/expected-expert-parallel-size: "1"
  modelexpress/expected-shards: "2"
resources:
  - ../base
patches:
  - target: {kind: Deployment}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --tensor-parallel-size=2}
      - {op: replace, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu, value: 2}
