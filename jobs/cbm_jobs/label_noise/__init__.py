"""The commands that find wrong labels, and act on them."""
