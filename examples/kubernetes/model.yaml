# What both examples need. Only the replica that reads storage touches the weights on this volume.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  accessModes: [ReadWriteMany]  # Add a storageClassName if the default class cannot do this.
  resources:
    requests: {storage: 2Ti}  # Two revisions, for an upgrade.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: inference
automountServiceAccountToken: false
