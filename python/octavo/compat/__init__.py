"""Octavo's attention under other libraries' interfaces. Every module here needs PyTorch."""
