"""The generating protocols. Each parses a body into a `Generation`, and renders its reply."""
