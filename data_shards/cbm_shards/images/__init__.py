"""Decoding, validating, resizing and augmenting images."""
