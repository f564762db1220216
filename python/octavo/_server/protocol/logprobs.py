"""Log-probabilities in the protocol's three forms."""

from collections.abc import Mapping, Sequence
from typing import Any

from octavo._outputs import Logprob
from octavo._text.tokenizer import Pieces

Scores = Mapping[int, Logprob]

_FLOOR = -9999.0  # JSON has no -inf.


class CompletionLogprobs:
    """One choice's, for /v1/completions, where each list has an entry for each token."""

    def __init__(self, names: Pieces, shown: Pieces) -> None:
        self.offset = 0
        """Characters of the choice's text so far."""
        self._names = names
        self._shown = shown
        self._lists = self._empty()

    def extend(self, token_ids: Sequence[int], positions: Sequence[Scores | None]) -> None:
        for token, scores in zip(token_ids, positions, strict=True):
            self._lists["tokens"].append(_name(self._names, token))
            self._lists["text_offset"].append(self.offset)
            self._lists["token_logprobs"].append(_finite(scores[token]) if scores else None)
            self._lists["top_logprobs"].append(self._top(scores) if scores else None)
            # Every character has one byte that is not a continuation byte.
            self.offset += sum(byte & 0xC0 != 0x80 for byte in self._shown[token])

    def take(self) -> dict[str, list[Any]]:
        lists, self._lists = self._lists, self._empty()
        return lists

    def _top(self, scores: Scores) -> dict[str, float]:
        top: dict[str, float] = {}
        for token in _likeliest_first(scores):  # Of two that are spelt alike, the likelier stays.
            top.setdefault(_name(self._names, token), _finite(scores[token]))
        return top

    @staticmethod
    def _empty() -> dict[str, list[Any]]:
        return {"tokens": [], "text_offset": [], "token_logprobs": [], "top_logprobs": []}


def chat_logprobs(
    names: Pieces, token_ids: Sequence[int], positions: Sequence[Scores], alternatives: int
) -> dict[str, Any]:
    def entry(token: int, scores: Scores) -> dict[str, Any]:
        logprob = _finite(scores[token])
        return {"token": _name(names, token), "logprob": logprob, "bytes": list(names[token])}

    content = []
    for token, scores in zip(token_ids, positions, strict=True):
        top = [entry(other, scores) for other in _likeliest_first(scores)[:alternatives]]
        content.append(entry(token, scores) | {"top_logprobs": top})
    return {"content": content}


def prompt_logprobs(positions: Sequence[Scores | None]) -> list[dict[int, Logprob] | None]:
    """vLLM's own form, by token id."""
    return [
        {token: Logprob(_finite(s), s.rank, s.decoded_token) for token, s in scores.items()}
        if scores
        else None
        for scores in positions
    ]


def _likeliest_first(scores: Scores) -> list[int]:
    return sorted(scores, key=lambda token: -scores[token].logprob)


def _name(names: Pieces, token: int) -> str:
    return names[token].decode(errors="replace")


def _finite(score: Logprob) -> float:
    return max(score.logprob, _FLOOR)
