# Expert parallelism over tensor-parallel ranks: each holds half of the experts.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -ep2
labels:
  - pairs: {modelexpress/layout: ep2}
    includeSelectors: true
commonAnnotations:
  modelexpress/expected-expert-parallel-size: "2"
  modelexpress/expected-shards: "2"
resources:
  - ../base
patches:
  - target: {kind: Deployment}
    patch: |-
      - {op: replace, path: /spec/template/spec/containers/0/args/0, value: ibm-granite/granite-3.1-1b-a400m-instruct}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --tensor-parallel-size=2}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --enable-expert-parallel}
      - {op: replace, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu, value: 2}
