"""Episodes in HDF5 files: the ALOHA, RoboMIND and robomimic layouts."""
