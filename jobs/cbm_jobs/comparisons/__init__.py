"""Results over seeds: as numbers, as tables and as pictures."""
