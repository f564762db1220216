"""What `octavo bench` runs. These modules are not a Python API."""
