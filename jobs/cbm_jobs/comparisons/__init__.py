"""`cbm compare`: averages runs over seeds, and measures their differences from a baseline."""
