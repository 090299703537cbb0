"""Tables presented as PyTorch datasets of windows."""
