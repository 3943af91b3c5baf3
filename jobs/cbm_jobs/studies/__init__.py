"""The papers' experiments that train on data."""
