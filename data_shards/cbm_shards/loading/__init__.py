"""The loader: the order of samples, the decoders, and FFCV."""
