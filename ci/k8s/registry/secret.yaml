# Empty on purpose: no pod starts until it has a `token` and a `valkey-password`. docs/deployment.md sets them.
apiVersion: v1
kind: Secret
metadata:
  name: modelexpress
type: Opaque
