"""Parquet files: as a table of their own, and as the data files of a LeRobot dataset."""
