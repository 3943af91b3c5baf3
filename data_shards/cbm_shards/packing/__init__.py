"""Writing a data set: splits, shards and layers of new labels."""
