"""What a request costs: one estimate, in bytes, that bounds every product of its sizes.

The time to set a request up, and to write its answer out, grows with the same products.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from octavo._requests.prompts import Prompt
from octavo._sampling import SamplingParams
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.generation import Delivery

# Bytes, rounded up from what each thing takes in Python, in the engine and as JSON.
_COMPLETION = 4096
_ID = 48  # In a Python list.
_ENGINE_ID = 16  # In each completion's copies of a list.
_EDIT = 192  # A token whose logit a completion changes. Every step copies it, so it weighs more.
_GRAMMAR_BYTE = 64
_BAD_LETTER = 128  # Of `bad_words`, as text and as two runs of tokens.
_TOKEN = 128  # A generated one, with its text.
_POSITION = 768  # That has log-probabilities.
_SCORE = 192  # One log-probability, while it is written out.
_REPEATED_SCORE = 80  # One of the prompt's, in one more choice.


@dataclass(frozen=True)
class Cost:
    fixed: int
    """From the start."""
    token: int
    """For each generated token."""
    scores: int
    """Besides, for each generated token's log-probabilities, until they are sent."""


def estimate(
    prompts: Sequence[Prompt],
    params: SamplingParams,
    delivery: Delivery,
    *,
    grammar_bytes: int,
    vocab_size: int,
) -> Cost:
    edits = len(params.logit_bias or ()) + len(params.stop_token_ids or ())
    allowed = len(params.allowed_token_ids or ())
    fixed = grammar_bytes * _GRAMMAR_BYTE + edits * _EDIT + allowed * _ID
    fixed += delivery.kept_bytes + sum(map(len, params.bad_words or ())) * _BAD_LETTER
    for prompt in prompts:
        tokens, text = len(prompt.token_ids), 4 * len(prompt.text or "")
        penalised = min(tokens, vocab_size) if params.repetition_penalty != 1 else 0
        each = _COMPLETION + (tokens + allowed) * _ENGINE_ID + (edits + penalised // 3) * _EDIT
        each += vocab_size // 4 + (text + tokens * _ENGINE_ID if delivery.repeats_prompt else 0)
        fixed += text + tokens * _ID
        if params.prompt_logprobs is not None:
            each += tokens * (params.prompt_logprobs + 1) * _REPEATED_SCORE
            fixed += tokens * _scores(params.prompt_logprobs)
        fixed += params.n * each
    return Cost(fixed, _TOKEN, 0 if params.logprobs is None else _scores(params.logprobs))


def too_costly(size: int, limit: int) -> ApiError:
    return ApiError(
        400,
        f"the request needs {size >> 20} MiB or more, but the limit is {limit >> 20} MiB "
        "(--max-request-memory); ask for fewer prompts, n, biases, log-probabilities or tokens",
        reason="request_too_costly",
    )


def _scores(alternatives: int) -> int:
    return _POSITION + (alternatives + 1) * _SCORE
