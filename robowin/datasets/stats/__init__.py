"""Measuring the statistics of a table, or of what a dataset puts out."""
