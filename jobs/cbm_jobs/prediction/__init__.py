"""`cbm predict`, `cbm serve` and `cbm export`: the commands that put a finished model to use."""
