apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
# components: [../../storage-class]
images:
  - {name: cbm-tram, newName: registry.example.com/cbm-tram, newTag: cpu}
patches:
  - target: {kind: RayCluster}
    patch: |-
      - op: remove
        path: /spec/workerGroupSpecs/0/template/spec/tolerations
      - op: replace
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {cpu: "3", memory: 10Gi, ephemeral-storage: 10Gi}
          limits: {cpu: "4", memory: 16Gi}
