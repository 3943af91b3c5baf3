"""Progress, tables and plots for people to read."""
