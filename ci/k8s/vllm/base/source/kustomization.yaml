apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -source
labels:
  - pairs: {modelexpress/role: source}
    includeSelectors: true
resources:
  - ../replica
