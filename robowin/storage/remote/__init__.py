"""Datasets on the Hub and behind fsspec URIs."""
