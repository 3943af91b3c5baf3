"""Sends commands to a Ray cluster, or renders them as Kubernetes manifests."""
