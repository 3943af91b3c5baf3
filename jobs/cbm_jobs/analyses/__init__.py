"""The jobs that examine a finished run (`evaluate`, `leakage` and `probe`), and what all such jobs share."""
