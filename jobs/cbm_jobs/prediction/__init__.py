"""The jobs that put a finished model to use."""
