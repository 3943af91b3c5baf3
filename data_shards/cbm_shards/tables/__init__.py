"""Reads any table of the user's as text: CSV, xlsx, Parquet, JSON Lines or a DataFrame."""
