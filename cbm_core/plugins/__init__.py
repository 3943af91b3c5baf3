"""Loads and registers users' methods, backbones, augmentations and metrics. Nothing here imports PyTorch."""
