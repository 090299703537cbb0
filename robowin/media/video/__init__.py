"""Video files: indexed, aligned with rows, decoded and spliced."""
