"""Labelling images with trained models."""
