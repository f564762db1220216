"""The parts of `octavo bench attention`."""
