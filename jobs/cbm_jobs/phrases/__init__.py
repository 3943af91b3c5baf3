"""Getting concepts without labelling every image."""
