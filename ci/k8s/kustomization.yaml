# An installation. Set the images, and choose layouts and components.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: modelexpress
resources:
  - registry
  - vllm/ep2
# components: [tls]
images:
  - {name: localhost/modelexpress-registry, newName: registry.example.com/modelexpress-registry}
  - {name: localhost/modelexpress-vllm, newName: registry.example.com/modelexpress-vllm}
