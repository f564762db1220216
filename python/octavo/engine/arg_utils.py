"""For scripts that import these from vLLM's module of the same name."""

from octavo._engine_args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
