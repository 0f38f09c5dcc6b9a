# It runs no HTTP server, so it has no probes and no Service.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: {modelexpress/node: follower}
    includeSelectors: true
nameSuffix: -follower
resources:
  - ../../base
patches:
  - target: {kind: Deployment}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --node-rank=1}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --headless}
      - {op: remove, path: /spec/template/spec/containers/0/startupProbe}
      - {op: remove, path: /spec/template/spec/containers/0/readinessProbe}
      - {op: remove, path: /spec/template/spec/containers/0/livenessProbe}
  - target: {kind: Service}
    patch: |-
      {$patch: delete, apiVersion: v1, kind: Service, metadata: {name: any}}
