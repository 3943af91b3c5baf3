"""Copying runs' folders to MLflow."""
