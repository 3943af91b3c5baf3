"""The jobs that examine a finished run."""
