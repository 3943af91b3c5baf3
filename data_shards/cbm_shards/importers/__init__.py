"""Readers of other people's layouts. Each gives a `Source` for `pack`."""
