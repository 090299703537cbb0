"""Decoding, encoding, resizing and caching of camera frames."""
