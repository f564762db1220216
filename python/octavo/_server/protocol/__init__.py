"""OpenAI's protocol, with vLLM's additions. Nothing here does I/O or waits."""
