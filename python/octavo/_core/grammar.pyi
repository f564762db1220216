from collections.abc import Sequence

import octavo._core.engine


class Vocabulary:
    def __init__(self, library_path: str, pieces: Sequence[bytes], end_tokens: Sequence[int]) -> None:
        """One piece a token; one that begins with 0xFF is not text."""

class Grammar:
    def __init__(self, vocabulary: Vocabulary, lark: str) -> None: ...

    def compile(self) -> None:
        """Raises ValueError if the grammar is bad. It does its work once."""

    def is_compiled(self) -> bool: ...

    def constrain(self, request: octavo._core.engine.Request) -> None:
        """The request must have the end tokens among its stop tokens."""
