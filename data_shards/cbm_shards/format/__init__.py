"""A packed data set on disk, and how it is read."""
