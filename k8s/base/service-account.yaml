# Ray's pods and MLflow run as this. Bind it to a cloud identity, and they need no keys in the Secret cbm-storage.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cbm-tram
