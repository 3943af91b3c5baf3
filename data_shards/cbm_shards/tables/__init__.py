"""Reading users' tables: CSV, xlsx and Parquet."""
