"""Window arithmetic: a window is a list of offsets from an anchor frame, bounded by its episode."""
