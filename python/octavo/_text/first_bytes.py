"""Refusing terminals whose `&` would keep llguidance's compiler busy without end.

It tries each first byte of each terminal with no limit on the work. JSON's strings are safe, since
they begin with a quote. So each terminal is put after a letter, and its first bytes are tried for
one mask, which has a limit.
"""

import functools
import importlib
import re
from collections.abc import Mapping
from typing import Any

from octavo._checks import BadInput
from octavo._text import lark

_FUEL = 1_000_000  # As much as llguidance allows for the rest of compiling.


def check_first_bytes(terminals: Mapping[str, str]) -> None:
    # With one letter, llguidance would follow the bytes that are forced, again with no limit.
    trials = {f"TRY_{name}": f"/[ab]/ {name}" for name, each in terminals.items() if " & " in each}
    if not trials:
        return
    library = importlib.import_module("llguidance")
    source = lark.grammar({"start": " | ".join(trials), **trials, **terminals})
    limits = library.LLParserLimits(step_lexer_fuel=_FUEL, precompute_large_lexemes=False)
    matcher = library.LLMatcher(_vocabulary(), source, log_level=0, limits=limits)
    matcher.compute_bitmask()
    if re.search("fuel|too many", matcher.get_error()):  # The compiler reports any other fault.
        raise BadInput(
            "the tools' patterns and lengths of strings are too much work in this model's syntax; "
            "leave some out, or make minLength and maxLength smaller"
        )


class _LetterAndByte:
    """Tokens, as `TokenizerWrapper` takes them: each byte, alone and after an `a`."""

    def __init__(self) -> None:
        self.tokens = [start + bytes([byte]) for start in (b"", b"a") for byte in range(256)]
        self.bos_token_id, self.eos_token_id = None, len(self.tokens)
        self.special_token_ids = [self.eos_token_id]
        self.tokens.append(b"<end>")

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@functools.cache
def _vocabulary() -> Any:
    library = importlib.import_module("llguidance")
    return library.LLTokenizer(library.TokenizerWrapper(_LetterAndByte()))
