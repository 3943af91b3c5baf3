"""`cbm revise`: a person's changes to a finished model, as a new run."""
