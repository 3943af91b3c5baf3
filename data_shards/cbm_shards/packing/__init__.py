"""Writes a data set: finds copies, draws the splits, and writes shards and layers of new labels."""
