"""What `cbm sweep` and `cbm reproduce` share: from a grid to finished trials."""
