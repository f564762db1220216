"""Speculative decoding: its options, the models that draft, and its line in the log."""
