"""Reads images and annotations in the layouts that they come in. Each importer returns a `Source` for `pack`."""
