"""Metrics, interventions, explanations, probes and the label audit."""
