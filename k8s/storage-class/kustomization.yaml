# For a cluster with no default StorageClass, such as a new one on EKS. Put your class's name in both patches.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: PersistentVolumeClaim}
    patch: |-
      - {op: add, path: /spec/storageClassName, value: gp2}
  - target: {kind: StatefulSet}
    patch: |-
      - {op: add, path: /spec/volumeClaimTemplates/0/spec/storageClassName, value: gp2}
