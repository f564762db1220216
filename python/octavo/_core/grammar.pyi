"""Grammars for the native engine, which follows them through llguidance's C interface."""

from collections.abc import Sequence
from typing import final

from octavo._core.engine import Request

@final
class Vocabulary:
    def __init__(
        self,
        library_path: str,  # of llguidance's shared library
        pieces: Sequence[bytes],  # one a token; one that begins with 0xFF is not text
        end_tokens: Sequence[int],  # allowed wherever an answer is complete
    ) -> None: ...

@final
class Grammar:
    def __init__(self, vocabulary: Vocabulary, lark: str) -> None: ...
    def compile(self) -> None:
        """Raises ValueError if the grammar is bad. It releases the GIL, and does its work once."""

    def is_compiled(self) -> bool: ...
    def constrain(self, request: Request) -> None:
        """The request must have the end tokens among its stop tokens."""
