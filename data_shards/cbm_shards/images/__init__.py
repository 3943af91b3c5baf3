"""Reading crops of stored images, and augmenting them."""
