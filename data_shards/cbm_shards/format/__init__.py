"""The format of a packed data set, and the classes that read it."""
