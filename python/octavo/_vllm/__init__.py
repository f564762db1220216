"""What Octavo does with each of vLLM's options, as a flag and as a keyword."""
