# Four GPUs to a pod, so that they talk through NVLink or shared memory. Pods talk over TCP, even on one machine.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../gpu
patches:
  - target: {kind: RayCluster}
    patch: |-
      - {op: replace, path: /spec/workerGroupSpecs/0/maxReplicas, value: 2}
      - op: replace
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {cpu: "36", memory: 120Gi, nvidia.com/gpu: "4", ephemeral-storage: 10Gi}
          limits: {cpu: "48", memory: 192Gi, nvidia.com/gpu: "4"}
