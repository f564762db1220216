"""For scripts that import this from vLLM's module of the same name."""

from octavo._cli.parser import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
