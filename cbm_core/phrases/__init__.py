"""Concepts that a vision-language model labels, from phrases."""
