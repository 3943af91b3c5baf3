"""Other people's methods, backbones, augmentations and metrics. Nothing here imports PyTorch."""
