"""Metrics, interventions, explanations, probes and leakage."""
