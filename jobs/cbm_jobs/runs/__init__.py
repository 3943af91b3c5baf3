"""`cbm train`, `cbm deliver` and `cbm ui`, with recipes and the records of runs."""
