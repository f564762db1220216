"""Model folders: finding their files, and reading the configuration and the weights."""
