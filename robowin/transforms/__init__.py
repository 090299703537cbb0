"""Callables that turn cells into tensors, and samples into other samples."""
