"""Episodes in HDF5 files."""
