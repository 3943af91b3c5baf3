# `cbm k8s render` also builds each RayJob's cluster from this one.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: cbm
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token, secretName: cbm-ray-token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300
    resources:
      requests: {cpu: 200m, memory: 512Mi}
      limits: {cpu: 500m, memory: 512Mi}
    securityContext: &container-security
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}

  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0"  # it runs the drivers, and no training
    template:
      metadata: &pod-metadata
        labels: {cbm-tram/role: ray, app.kubernetes.io/part-of: cbm-tram}
      spec:
        serviceAccountName: cbm-tram
        terminationGracePeriodSeconds: 60
        securityContext: &pod-security
          runAsNonRoot: true
          runAsUser: 1000
          fsGroup: 1000
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray-head
            image: cbm-tram
            env: &cache-size  # the size of the volume below. A pod that exceeds it is evicted
              - {name: CBM_CACHE_VOLUME_GB, value: "40"}
            envFrom: &environment
              - configMapRef: {name: cbm-settings}
              - secretRef: {name: cbm-storage, optional: true}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            resources:
              requests: {cpu: "1", memory: 6Gi}
              limits: {cpu: "4", memory: 12Gi}
            readinessProbe:
              httpGet: {path: /api/gcs_healthz, port: 8265}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 10
            livenessProbe: &liveness
              httpGet: {path: /api/local_raylet_healthz, port: 52365}
              initialDelaySeconds: 30
              periodSeconds: 10
              timeoutSeconds: 5
              failureThreshold: 30
            securityContext: *container-security
            volumeMounts: &mounts
              - {name: shared-memory, mountPath: /dev/shm}
              - {name: cache, mountPath: /cache}
        volumes: &volumes
          - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
          - {name: cache, emptyDir: {sizeLimit: 40Gi}}

  workerGroupSpecs:
    - groupName: workers
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams:
        object-store-memory: "1000000000"  # only small messages pass through it
      template:
        metadata: *pod-metadata
        spec:
          serviceAccountName: cbm-tram
          automountServiceAccountToken: false  # only the head needs the API. A cloud identity has a token of its own
          restartPolicy: Never  # the autoscaler replaces a pod, and must not find two Rays in one
          terminationGracePeriodSeconds: 60
          securityContext: *pod-security
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: cbm-tram
              env: *cache-size
              envFrom: *environment
              resources:  # Ray counts the limits. The requests fit what is left of a machine with 8 cores and 30 GB
                requests: {cpu: "6", memory: 20Gi, nvidia.com/gpu: "1", ephemeral-storage: 10Gi}
                limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
              readinessProbe:
                httpGet: {path: /api/local_raylet_healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 10
              livenessProbe: *liveness
              securityContext: *container-security
              volumeMounts: *mounts
          volumes: *volumes
