apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -target
labels:
  - pairs: {modelexpress/role: target}
    includeSelectors: true
resources:
  - ../replica
