"""Log-probabilities in the protocol's three forms.

Each position is encoded as it is made, since JSON is far smaller than the objects that spell it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from octavo._core.engine import Logprobs
from octavo._requests.completion import by_token
from octavo._text.stream import Utf8Decoder
from octavo._text.tokenizer import Pieces

_FLOOR = -9999.0  # JSON has no -inf.


@dataclass
class Columns:
    """The form of /v1/completions, where each list has an entry for each token."""

    tokens: list[str] = field(default_factory=list)
    text_offset: list[int] = field(default_factory=list)
    token_logprobs: list[float | None] = field(default_factory=list)
    top_logprobs: list[Raw | None] = field(default_factory=list)

    def __add__(self, later: "Columns") -> "Columns":
        return Columns(*(getattr(self, f.name) + getattr(later, f.name) for f in fields(self)))


class Offsets:
    """Where each token's text starts, in characters."""

    def __init__(self, start: int = 0) -> None:
        self._whole = start
        self._decoder = Utf8Decoder(errors="replace")

    def next(self, share: bytes) -> int:
        """A character that an earlier token began counts as that token's."""
        offset = self._whole + bool(self._decoder.getstate()[0])
        self._whole += len(self._decoder.decode(share))
        return offset


def completion_logprobs(
    names: Pieces,
    token_ids: Sequence[int],
    positions: Iterable[Logprobs | None],
    offsets: Iterable[int],
) -> Columns:
    columns = Columns([_name(names, token) for token in token_ids], list(offsets))
    for scores in positions:
        top: dict[str, float] = {}
        # Of two that are spelt alike, the likelier stays.
        for token, logprob in _likeliest_first(scores) if scores else ():
            top.setdefault(_name(names, token), logprob)
        columns.token_logprobs.append(max(scores.logprob, _FLOOR) if scores else None)
        columns.top_logprobs.append(Raw(encode(top)) if scores else None)
    return columns


def chat_logprobs(
    names: Pieces, token_ids: Sequence[int], positions: Iterable[Logprobs], alternatives: int
) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {"token": _name(names, token), "logprob": logprob, "bytes": list(names[token])}

    content = []
    for token, scores in zip(token_ids, positions, strict=True):
        top = [entry(*other) for other in _likeliest_first(scores)[:alternatives]]
        own = entry(token, max(scores.logprob, _FLOOR))
        content.append(Raw(encode(own | {"top_logprobs": top})))
    return {"content": content}


def prompt_logprobs(names: Pieces | None, positions: Iterable[Logprobs]) -> Raw:
    """vLLM's own form, by token id. Nothing predicts the first token."""
    encoded: list[Raw | None] = [None]
    for scores in positions:
        listed = by_token(scores, names)
        for score in listed.values():
            score.logprob = max(score.logprob, _FLOOR)
        encoded.append(Raw(encode(listed)))
    return Raw(encode(encoded))


def _likeliest_first(scores: Logprobs) -> list[tuple[int, float]]:
    """The position's own token is among them, and wins a tie."""
    others = (pair for pair in scores.top if pair[0] != scores.token)
    pairs = sorted([(scores.token, scores.logprob), *others], key=lambda pair: -pair[1])
    return [(token, max(logprob, _FLOOR)) for token, logprob in pairs]


def _name(names: Pieces, token: int) -> str:
    return names[token].decode(errors="replace")
