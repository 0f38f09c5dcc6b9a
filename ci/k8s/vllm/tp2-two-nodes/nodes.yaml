apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  strategy: {type: Recreate}
  template:
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: vllm}
              # kustomize adds the layout to the selector, and a key may not be in both.
              matchLabelKeys: [modelexpress/role]
      containers:
        - name: vllm
          env:
            - name: ROLE
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['modelexpress/role']"}
            - name: LAYOUT
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['modelexpress/layout']"}
            - name: VLLM_HOST_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
