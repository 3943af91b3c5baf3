apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: cbm
resources:
  - settings.yaml
  - service-account.yaml
  - raycluster.yaml
  - mlflow.yaml
  - postgres.yaml
  - network-policies.yaml
