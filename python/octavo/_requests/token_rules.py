"""Rules about runs of tokens, which the engine enforces by masks, as it does a grammar."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from octavo import _checks
from octavo._checks import BadInput
from octavo._core.grammar import Grammar
from octavo._model import Model

_MAX_BAD_TOKENS = 8192
_BLANKS = ["".join(run) for size in (1, 2, 3) for run in itertools.product(" \t\r\n", repeat=size)]


class ThoughtBudget(NamedTuple):
    tokens: int
    opener: str
    closer: str
    has_begun: bool
    """Whether the prompt has opened the thought."""
    is_only_at_start: bool
    """Whether an opener is text unless it begins the reply, after any whitespace."""


def with_rules(
    model: Model, grammar: Grammar | None, bad_words: Sequence[str], budget: ThoughtBudget | None
) -> Grammar | None:
    if not bad_words and budget is None:
        return grammar
    narrowed = grammar or Grammar.any_tokens(model.vocab_size)
    if bad_words:
        narrowed = narrowed.without_runs(_bad_runs(model, bad_words))
    if budget is not None:
        narrowed = _with_budget(model, narrowed, budget)
    return narrowed


def _with_budget(model: Model, grammar: Grammar, budget: ThoughtBudget) -> Grammar:
    texts = [budget.opener, budget.closer, *_BLANKS]
    opener, closer, *blanks = _encode(model, "thinking_token_budget", texts)
    return grammar.with_thought_budget(
        min(budget.tokens, model.max_model_len),
        opener=opener,
        closer=closer,
        has_begun=budget.has_begun,
        lead_in=sorted(set(opener).union(*blanks)) if budget.is_only_at_start else None,
    )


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
