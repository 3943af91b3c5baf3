"""From files, PIL images and arrays to the pixels that a model takes. Nothing here imports PyTorch."""
