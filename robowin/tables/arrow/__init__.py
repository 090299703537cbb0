"""Arrow data, from Parquet files or from memory, as columns."""
