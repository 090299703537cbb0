"""Noise coupling for flow policies."""
