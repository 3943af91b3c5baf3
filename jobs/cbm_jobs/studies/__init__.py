"""`cbm reproduce`: the papers' experiments. A *study* trains on data, and a *simulation* makes up its data."""
