# Mutual TLS for the registry and the workers, from a secret named modelexpress-tls.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, labelSelector: app.kubernetes.io/part-of=modelexpress}
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: MX_TLS_DIR, value: /run/secrets/modelexpress-tls}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: MX_TLS_MUTUAL, value: "true"}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: tls, mountPath: /run/secrets/modelexpress-tls, readOnly: true}
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: tls, secret: {secretName: modelexpress-tls, defaultMode: 0440}}
  # The kubelet's gRPC probes do not speak TLS. Callers still get UNAVAILABLE while the store is down.
  - target: {kind: Deployment, name: modelexpress-registry}
    patch: |-
      - {op: remove, path: /spec/template/spec/containers/0/startupProbe/grpc}
      - {op: add, path: /spec/template/spec/containers/0/startupProbe/tcpSocket, value: {port: grpc}}
      - {op: remove, path: /spec/template/spec/containers/0/readinessProbe/grpc}
      - {op: add, path: /spec/template/spec/containers/0/readinessProbe/tcpSocket, value: {port: grpc}}
      - {op: remove, path: /spec/template/spec/containers/0/livenessProbe/grpc}
      - {op: add, path: /spec/template/spec/containers/0/livenessProbe/tcpSocket, value: {port: grpc}}
