"""Load, cache use and latency, under vLLM's names."""
