# The follower must reach its head before that is ready.
apiVersion: v1
kind: Service
metadata:
  name: rendezvous-source
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {modelexpress/role: source, modelexpress/node: head}
---
apiVersion: v1
kind: Service
metadata:
  name: rendezvous-target
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {modelexpress/role: target, modelexpress/node: head}
