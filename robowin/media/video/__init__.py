"""Video files: indexed, aligned with rows, decoded and spliced."""

import av

PYAV_VERSION = tuple(map(int, av.__version__.split(".")[:2]))
