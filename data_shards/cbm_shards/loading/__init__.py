"""The loader: the order of samples, the decoders that prepare batches, and the optional FFCV reader."""
