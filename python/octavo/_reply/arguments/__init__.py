"""The notations that calls' arguments are written in: reading each as JSON, and their grammars."""
