"""Episodes in HDF5 files: one to a file, one to a group, or end to end in flat arrays."""
