"""RLDS datasets, as TensorFlow Datasets writes them, read in place and without TensorFlow."""
