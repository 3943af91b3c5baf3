apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
images:
  - {name: cbm-tram, newName: registry.example.com/cbm-tram, newTag: cuda}
