"""A package, so that its tests can share one Ray cluster that ends with them."""
