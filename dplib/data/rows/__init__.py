"""Read the named columns of CSV, JSON, Parquet and the like, for texts, tables and groups."""
