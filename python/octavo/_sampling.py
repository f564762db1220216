"""What a request asks for."""

import copy
import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from octavo import _checks
from octavo._core import engine as native
from octavo._structured import StructuredOutputsParams


class RequestOutputKind(enum.Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0
    """All so far."""
    DELTA = 1
    """What is new since the output before."""
    FINAL_ONLY = 2
    """Everything, in one output at the end."""


@dataclass(kw_only=True)
class SamplingParams:
    """How to sample, when to stop and what to report. Names and meanings are vLLM's."""

    n: int = 1
    """Completions of each prompt."""
    temperature: float = 1.0
    """0 always takes the likeliest token."""
    top_p: float = 1.0
    top_k: int = 0
    """0 or -1 is off."""
    min_p: float = 0.0
    seed: int | None = None
    """None or -1 takes the next seed in a sequence that the `LLM`'s seed starts."""

    max_tokens: int | None = 16
    """None runs to the model's length."""
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    """Unlike the other two, this counts the prompt's tokens as well."""
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    """The token that would complete one of these, as it is usually tokenised, is forbidden."""
    structured_outputs: StructuredOutputsParams | None = None

    logprobs: int | None = None
    """Alternatives to report beside each generated token."""
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    detokenize: bool = True
    """False leaves the text empty, and the alternatives without `decoded_token`."""
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def __post_init__(self) -> None:
        self._check_draws()
        self._check_stops()
        self._check_edits()
        self._check_structure()
        self._check_reports()

    def _check_draws(self) -> None:
        self.n = _checks.integer("n", self.n, 1)
        self.temperature = _checks.real(
            "temperature", self.temperature, "finite and at least 0", lambda t: 0 <= t < math.inf
        )
        self.top_p = _checks.real("top_p", self.top_p, "in (0, 1]", lambda p: 0 < p <= 1)
        self.top_k = _checks.integer("top_k", self.top_k, -1)
        self.min_p = _checks.real("min_p", self.min_p, "in [0, 1]", lambda p: 0 <= p <= 1)
        if self.seed is not None:
            self.seed = None if _checks.integer("seed", self.seed) == -1 else int(self.seed)

    def _check_stops(self) -> None:
        if self.max_tokens is not None:
            self.max_tokens = _checks.integer("max_tokens", self.max_tokens, 1)
        self.min_tokens = _checks.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            _checks.reject("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)

        given = () if self.stop is None else self.stop
        stops = [given] if isinstance(given, str) else given
        if not isinstance(stops, Sequence) or not all(s and isinstance(s, str) for s in stops):
            _checks.reject("stop", "a string or a list of strings, none of them empty", self.stop)
        self.stop = list(stops)
        ids = () if self.stop_token_ids is None else self.stop_token_ids
        self.stop_token_ids = _checks.token_ids("stop_token_ids", ids)
        _checks.flag("ignore_eos", self.ignore_eos)

    def _check_edits(self) -> None:
        for name in ("presence_penalty", "frequency_penalty"):
            penalty = _checks.real(name, getattr(self, name), "in [-2, 2]", lambda p: -2 <= p <= 2)
            setattr(self, name, penalty)
        self.repetition_penalty = _checks.real(
            "repetition_penalty",
            self.repetition_penalty,
            "finite and above 0",
            lambda penalty: 0 < penalty < math.inf,
        )
        if self.logit_bias is not None:
            self.logit_bias = _checked_biases(self.logit_bias)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _checks.token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                _checks.reject("allowed_token_ids", "None or at least one id", [])
        if (words := self.bad_words) is not None:
            is_list = isinstance(words, list | tuple)
            if not is_list or not all(isinstance(word, str) and word.strip() for word in words):
                _checks.reject("bad_words", "a list of strings, none of them blank", words)
            self.bad_words = list(words)

    def _check_reports(self) -> None:
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(self, name)) is not None:
                setattr(self, name, _checks.integer(name, count, 0, native.MAX_LOGPROBS))
        for name in ("include_stop_str_in_output", "skip_special_tokens", "detokenize"):
            _checks.flag(name, getattr(self, name))
        if self.stop and not self.detokenize:
            raise _checks.BadInput("stop strings need the text; leave out detokenize=False")
        if not isinstance(self.output_kind, RequestOutputKind):
            _checks.reject("output_kind", "a RequestOutputKind", self.output_kind)

    def _check_structure(self) -> None:
        given = self.structured_outputs
        if given is None:
            return
        if not isinstance(given, StructuredOutputsParams):
            _checks.reject("structured_outputs", "a StructuredOutputsParams", given)
        self.structured_outputs = replace(given)  # Checks it again, in case it has been changed.


def _checked_biases(biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        _checks.reject("logit_bias", "a dict from token id to bias", biases)
    checked = {}
    for key, bias in biases.items():
        is_json_key = isinstance(key, str) and key.isdecimal() and len(key) < 100
        token = int(key) if is_json_key else _checks.integer("each key of logit_bias", key)
        checked[token] = _checks.real(
            f"logit_bias[{token}]", bias, "finite or -inf", lambda value: value < math.inf
        )
    return checked
