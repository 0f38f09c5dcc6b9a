apiVersion: v2
name: modelexpress
description: The registry through which inference replicas find the peers that hold their weights.
type: application
version: 1.0.0
appVersion: 1.0.0
kubeVersion: ">=1.27.0-0"  # For gRPC probes.
