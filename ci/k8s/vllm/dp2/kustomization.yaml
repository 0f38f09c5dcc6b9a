# A dense model's data-parallel ranks hold the same bytes, so they are one shard.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -dp2
labels:
  - pairs: {modelexpress/layout: dp2}
    includeSelectors: true
commonAnnotations:
  modelexpress/expected-expert-parallel-size: "1"
  modelexpress/expected-shards: "1"
resources:
  - ../base
patches:
  - target: {kind: Deployment}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --data-parallel-size=2}
      - {op: replace, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu, value: 2}
