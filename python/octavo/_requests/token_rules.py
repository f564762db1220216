"""Rules about runs of tokens, which the engine enforces by masks, as it does a grammar."""

from collections.abc import Sequence
from typing import NamedTuple

from octavo import _checks
from octavo._checks import BadInput
from octavo._core.grammar import Grammar
from octavo._model import Model

_MAX_BAD_TOKENS = 8192


class ThoughtBudget(NamedTuple):
    tokens: int
    opener: str
    closer: str
    has_begun: bool
    """Whether the prompt has opened the thought."""


def with_rules(
    model: Model, grammar: Grammar | None, bad_words: Sequence[str], budget: ThoughtBudget | None
) -> Grammar | None:
    if not bad_words and budget is None:
        return grammar
    narrowed = grammar or Grammar.any_tokens(model.vocab_size)
    if bad_words:
        narrowed = narrowed.without_runs(_bad_runs(model, bad_words))
    if budget is not None:
        opener, closer = _encode(model, "thinking_token_budget", [budget.opener, budget.closer])
        tokens = min(budget.tokens, model.max_model_len)
        narrowed = narrowed.with_thought_budget(
            tokens, opener=opener, closer=closer, has_begun=budget.has_begun
        )
    return narrowed


def _bad_runs(model: Model, words: Sequence[str]) -> list[list[int]]:
    """A word has other tokens after a space than at the start of a text."""
    forms = [space + word.lstrip() for word in words for space in ("", " ")]
    runs = [run for run in _encode(model, "bad_words", forms) if run]
    if (tokens := sum(map(len, runs))) > _MAX_BAD_TOKENS:
        raise BadInput(
            f"bad_words have {tokens} tokens, with and without a space before each, but the "
            f"limit is {_MAX_BAD_TOKENS}"
        )
    return runs


def _encode(model: Model, option: str, texts: Sequence[str]) -> list[list[int]]:
    runs = model.require_tokenizer(option).encode(texts, add_special_tokens=False)
    _checks.in_vocabulary(option, [token for run in runs for token in run], model.vocab_size)
    return runs
