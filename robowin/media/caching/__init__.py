"""The cache of decoded frames, in memory or on disk."""
