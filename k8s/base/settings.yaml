# The environment of every Ray pod. Credentials are in the Secret cbm-storage.
apiVersion: v1
kind: ConfigMap
metadata:
  name: cbm-settings
data:
  MLFLOW_TRACKING_URI: http://mlflow:5000
  CBM_MLFLOW_LINK: http://localhost:5000  # where `kubectl port-forward` puts it
  CBM_CLUSTER_AUTOSCALES: "true"  # so a job waits for nodes, unless the autoscaler says that it cannot add them
  CBM_CACHE_DIR: /cache
  CBM_CACHE_GB: "30"  # the volume also holds what is downloaded from a model hub
  XDG_CACHE_HOME: /cache
  AWS_EC2_METADATA_DISABLED: "true"
  RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S: "50"  # on SIGTERM, a node gives its workers this long to save
