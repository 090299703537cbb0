"""Recorded robot episodes to PyTorch training batches."""

import lazy_loader

# The public names are listed in __init__.pyi and imported on use, so the command line starts without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
