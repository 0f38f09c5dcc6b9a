apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - secret.yaml
  - valkey.yaml
  - registry.yaml
  - network-policy.yaml
