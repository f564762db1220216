"""A model's grammars. Requests that bring the same one share its compiled form."""

import functools
import re

from octavo._checks import BadInput
from octavo._core.grammar import Grammar, Vocabulary
from octavo._model import Model
from octavo._structured import StructuredOutputsParams
from octavo._text import lark

_GRAMMARS_KEPT = 64
_LONGEST_PIECE = 250  # In bytes. llguidance cannot index a token of any length.
_NOT_TEXT = b"\xff"
# llguidance's errors point into the Lark, which users never see.
_PLACE_IN_LARK = re.compile(r"^ *\d* \| .*|^ *\^+$|\b(at )?\d+\(\d+\): ", re.MULTILINE)


class Grammars:
    """Any thread may call it."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._vocabulary: Vocabulary | None = None
        self._recent = functools.lru_cache(_GRAMMARS_KEPT)(self._make)

    def vocabulary(self) -> Vocabulary:
        """The first call indexes every token, and holds the GIL for much of that."""
        if self._vocabulary is None:
            self._vocabulary = _index_tokens(self._model)
        return self._vocabulary

    def for_answer(self, params: StructuredOutputsParams) -> Grammar:
        return self.from_lark(lark.whole_answer(params))

    def from_lark(self, source: str, cache_salt: str = "") -> Grammar:
        """Quick, because it does not compile. Only equal salts share a grammar."""
        return self._recent(source, cache_salt)

    def _make(self, source: str, _cache_salt: str) -> Grammar:
        return Grammar(self.vocabulary(), source)


def compile_grammar(grammar: Grammar) -> None:
    """It can be slow, and releases the GIL."""
    try:
        grammar.compile()
    except ValueError as error:
        reason = " ".join(_PLACE_IN_LARK.sub("", str(error).partition("<backtrace>")[0]).split())
        brief = reason if len(reason) < 500 else f"{reason[:200]} ... {reason[-200:]}"
        raise BadInput(f"the grammar is refused: {brief}") from None


def _index_tokens(model: Model) -> Vocabulary:
    tokenizer = model.require_tokenizer("structured output")
    if not model.end_token_ids:
        raise BadInput("a grammar needs an end-of-sequence token, and the model has none")
    # An empty piece is never allowed. What a long one spells can be written in shorter ones.
    spelt = map(tokenizer.spell, range(model.vocab_size))
    pieces = [piece if len(piece) <= _LONGEST_PIECE else b"" for piece in spelt]
    for token in {*tokenizer.markers.values(), *model.end_token_ids}:
        if token < len(pieces):
            pieces[token] = _NOT_TEXT + pieces[token]
    return Vocabulary(lark.library_path(), pieces, sorted(model.end_token_ids))
