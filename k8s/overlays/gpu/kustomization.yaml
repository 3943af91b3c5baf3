apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
# components: [../../storage-class]
images:
  - {name: cbm-tram, newName: registry.example.com/cbm-tram, newTag: cuda}
