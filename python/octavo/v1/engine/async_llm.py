"""For scripts that import this from vLLM's module of the same name."""

from octavo._async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
