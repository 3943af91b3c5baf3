"""Read crops of stored images, and augment them."""
