"""Steps on samples and batches."""
