"""Finished models: saving, loading and exporting them."""
