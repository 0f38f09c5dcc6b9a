# One GPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -single
labels:
  - pairs: {modelexpress/layout: single}
    includeSelectors: true
commonAnnotations:
  modelexpress/expected-expert-parallel-size: "1"
  modelexpress/expected-shards: "1"
resources:
  - ../base
