# Serves a finished run inside the cluster. Set the image and the run, then: kubectl apply -n cbm -f k8s/examples/serve.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: model
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: model}
  template:
    metadata:
      labels: {app.kubernetes.io/name: model, app.kubernetes.io/part-of: cbm-tram}
    spec:
      serviceAccountName: cbm-tram  # for the bucket
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: model
          image: registry.example.com/cbm-tram:cuda
          command: [cbm, serve, "s3://lab/runs/birds", --host=0.0.0.0, --port=8000]
          env:
            - {name: AWS_EC2_METADATA_DISABLED, value: "true"}
          envFrom:
            - secretRef: {name: cbm-storage, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 3Gi}  # for a GPU, add nvidia.com/gpu: 1, and allow 6Gi
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}  # until the Service has stopped sending requests here
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: model
spec:
  type: ClusterIP
  selector: {app.kubernetes.io/name: model}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# The server has no login, so only pods with this label may call it. People come in by `kubectl port-forward`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: model
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: model}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {cbm-tram/role: model-client}
      ports:
        - {port: 8000}
