"""Turn files, PIL images and arrays into the pixels that a model takes. Nothing here imports PyTorch."""
