"""Measures a trained model: metrics, confusion matrices, linear probes and leakage."""
