# The two differ only in name. Whichever starts first reads storage, and the other loads from it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - source
  - target
