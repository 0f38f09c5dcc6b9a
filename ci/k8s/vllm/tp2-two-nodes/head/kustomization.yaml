apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: {modelexpress/node: head}
    includeSelectors: true
nameSuffix: -head
resources:
  - ../../base
patches:
  - target: {kind: Deployment}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --node-rank=0}
