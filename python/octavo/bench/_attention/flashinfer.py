"""The ways in which FlashInfer can run a problem."""

import functools
import itertools
from collections.abc import Callable, Sequence

from octavo.bench._attention.flashinfer_calls import Call, Calls
from octavo.bench._attention.problem import Attempt, Group, Problem, Way

_Planner = Callable[[Sequence[Group]], Call]
_MOST_DRAFT_TOKENS = 16
_MOST_ROWS_IN_16_BITS = 32
"""XQA verifies drafts in 16-bit math up to so many rows for each KV head, even on an FP8 cache."""


def ways(problem: Problem, fp8_math: bool) -> dict[str, Way]:
    """One call for the batch, or its leading decodes or drafts in a call of their own.

    `fp8_math` adds the ways that round Q to FP8. That rounding is not timed.
    """
    calls = Calls(problem)
    tokens = problem.groups[0].requests.query_tokens
    short = list(itertools.takewhile(lambda g: g.requests.query_tokens == tokens, problem.groups))
    chunks = problem.groups[len(short) :]

    def way(*parts: tuple[_Planner, Sequence[Group]]) -> Way:
        def attempt() -> Attempt:
            stacked = any(planner == calls.fmha_v2 for planner, _ in parts)
            return calls.attempt(*(planner(groups) for planner, groups in parts), stacked=stacked)

        return attempt

    prefills = _prefills(calls, problem, fp8_math)
    whole = {"BatchAttention": calls.batch_attention, "prefill": calls.prefill, **prefills}
    found = {name: way((planner, problem.groups)) for name, planner in whole.items()}
    for first, decode in _decoders(calls, problem, fp8_math).items():
        if not chunks:
            found[first] = way((decode, short))
            continue
        for second, prefill in prefills.items():
            found[f"{first} + {second}"] = way((decode, short), (prefill, chunks))
    return found


def _prefills(calls: Calls, problem: Problem, fp8_math: bool) -> dict[str, _Planner]:
    cache = problem.cache[0]
    if fp8_math and cache.element_size() == 1:
        return {
            "FP8 prefill": functools.partial(calls.prefill, fp8=True),
            "FP8 cuDNN": functools.partial(calls.prefill, fp8=True, backend="cudnn"),
            "FP8 FMHA v2": calls.fmha_v2,
        }
    found: dict[str, _Planner] = {"prefill": calls.prefill}
    if cache.dtype == problem.q.dtype:
        found["FMHA v2"] = calls.fmha_v2
    return found


def _decoders(calls: Calls, problem: Problem, fp8_math: bool) -> dict[str, _Planner]:
    """For the requests that have as many query tokens as the first."""
    tokens, cache = problem.groups[0].requests.query_tokens, problem.cache[0]
    found: dict[str, _Planner] = {}
    if tokens == 1:
        found["decode"] = calls.decode
        found["decode without tensor cores"] = functools.partial(calls.decode, tensor_cores=False)
    rows = tokens * problem.q.shape[1] // cache.shape[2]
    in_16_bits = cache.element_size() == 2 or (tokens > 1 and rows <= _MOST_ROWS_IN_16_BITS)
    if tokens <= _MOST_DRAFT_TOKENS and (fp8_math or in_16_bits):
        found["XQA"] = calls.xqa
    return found
