"""Recipes, the records of runs, and `cbm train`."""
