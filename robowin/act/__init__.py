"""Samples in the forms that ACT trains on."""
