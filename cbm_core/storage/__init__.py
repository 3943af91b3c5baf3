"""Folders, S3, locks, tensor files, and the store of stages."""
