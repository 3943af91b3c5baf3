"""The jobs that pack, inspect and relabel data sets."""
