from collections.abc import Sequence

import octavo._core.engine


class Vocabulary:
    def __init__(self, library_path: str, pieces: Sequence[bytes], end_tokens: Sequence[int]) -> None:
        """One piece a token; one that begins with 0xFF is not text."""

class Grammar:
    def __init__(self, vocabulary: Vocabulary, lark: str) -> None: ...

    @staticmethod
    def any_tokens(vocab_size: int) -> Grammar: ...

    def without_runs(self, runs: Sequence[Sequence[int]]) -> Grammar:
        """src/engine/token_rules.h explains it."""

    def with_thought_budget(self, tokens: int, *, opener: Sequence[int], closer: Sequence[int], has_begun: bool, lead_in: Sequence[int] | None = None) -> Grammar:
        """src/engine/token_rules.h explains it."""

    def compile(self) -> None:
        """Raises ValueError if the grammar is bad. It does its work once."""

    def is_compiled(self) -> bool: ...

    def constrain(self, request: octavo._core.engine.Request) -> None:
        """The request must have the end tokens among its stop tokens."""
