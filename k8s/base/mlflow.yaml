apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  replicas: 1
  strategy: {type: Recreate}  # only one pod can mount its volume
  selector:
    matchLabels: {app.kubernetes.io/name: mlflow}
  template:
    metadata:
      labels: {app.kubernetes.io/name: mlflow, app.kubernetes.io/part-of: cbm-tram}
    spec:
      serviceAccountName: cbm-tram  # for artifacts in a bucket
      automountServiceAccountToken: false
      enableServiceLinks: false  # the Service's own MLFLOW_PORT is a URL, which the server would take for its port
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mlflow
          image: cbm-tram
          command: [mlflow, server]
          args:
            - --host=$(LISTEN_ADDRESS)
            - --port=$(PORT)
            - --workers=2
            - --backend-store-uri=postgresql+psycopg2://mlflow@$(DATABASE_ADDRESS)/mlflow
            - --artifacts-destination=$(ARTIFACTS)
            # Any other name gets 403, while /health goes on answering 200.
            - --allowed-hosts=mlflow:$(PORT),localhost:*,127.0.0.1:*
          env:
            - {name: LISTEN_ADDRESS, value: 0.0.0.0}
            - {name: PORT, value: "5000"}
            - {name: DATABASE_ADDRESS, value: "postgres:5432"}
            - {name: ARTIFACTS, value: /artifacts}  # or an s3:// URL
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            - {name: MLFLOW_ENABLE_AI_GATEWAY, value: "false"}
            - {name: MLFLOW_MODEL_CATALOG_URI, value: ""}
            - {name: MLFLOW_DISABLE_TELEMETRY, value: "true"}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: cbm-postgres, key: password}
          envFrom:
            - secretRef: {name: cbm-storage, optional: true}
          ports:
            - {name: http, containerPort: 5000}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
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
            failureThreshold: 12
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: artifacts, mountPath: /artifacts}
      volumes:
        - name: artifacts
          persistentVolumeClaim: {claimName: mlflow-artifacts}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mlflow-artifacts
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  type: ClusterIP
  selector: {app.kubernetes.io/name: mlflow}
  ports:
    - {name: http, port: 5000, targetPort: http}
