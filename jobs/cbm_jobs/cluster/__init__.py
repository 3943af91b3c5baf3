"""Checks a machine or a Ray cluster, sends commands to a cluster, and renders them as Kubernetes manifests."""
