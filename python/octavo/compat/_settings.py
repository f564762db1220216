"""`Attention` instances for interfaces that have no place to keep one."""

import threading
from dataclasses import dataclass, fields
from typing import Literal, NamedTuple

import torch

from octavo._core.attention import MAX_PAGE_IDS, MAX_QUERY_TOKENS, MAX_REQUESTS
from octavo.attention import Attention, CacheSpec


class Limits(NamedTuple):
    max_requests: int
    max_query_tokens: int
    max_page_ids: int

    def with_room(self) -> "Limits":
        """Limits that hold these, and seldom change from one batch to the next."""
        usual = (MAX_REQUESTS, MAX_QUERY_TOKENS, MAX_PAGE_IDS)
        return Limits(
            *(max(u, 1 << (n - 1).bit_length()) for u, n in zip(usual, self, strict=True))
        )


@dataclass(frozen=True)
class Settings:
    """The options of an `Attention`, as a value that can be a key."""

    num_heads: int
    causal: bool = True
    window: int = 0
    soft_cap: float = 0.0
    alibi_slopes: tuple[float, ...] | None = None
    custom_mask: Literal["full"] | None = None
    allow_splits: bool = True
    math: Literal["exact", "fast"] = "exact"
    batch_invariant: bool = False

    def make(self, spec: CacheSpec, limits: Limits) -> Attention:
        options = {field.name: getattr(self, field.name) for field in fields(self)}
        return Attention(spec, **options, **limits._asdict())


_Kind = tuple[CacheSpec, Settings, Limits]
_MOST_RECENT = 16
_recent: dict[tuple[_Kind, int, int], Attention] = {}  # by thread and stream too; oldest first
_captured: dict[_Kind, Attention] = {}  # never freed, since a graph may still be replayed
_lock = threading.Lock()


def shared_attention(spec: CacheSpec, settings: Settings, batch: Limits) -> Attention:
    """An instance with room for `batch` that only this thread uses, on the current stream. During
    a capture, one that only graphs use."""
    kind = (spec, settings, batch.with_room())
    on_gpu = str(spec.device) != "cpu"
    stream = torch.cuda.current_stream(spec.device).cuda_stream if on_gpu else 0
    with _lock:
        if on_gpu and torch.cuda.is_current_stream_capturing():
            return _for_graphs(kind)
        key = (kind, threading.get_ident(), stream)
        attention = _recent.pop(key) if key in _recent else settings.make(spec, kind[2])
        _recent[key] = attention
        if len(_recent) > _MOST_RECENT:
            del _recent[next(iter(_recent))]
        return attention


def shared_attentions() -> list[Attention]:
    with _lock:
        return [*_recent.values(), *_captured.values()]


def _for_graphs(kind: _Kind) -> Attention:
    """Nothing can be allocated during a capture, so this takes over the warm-up's instance."""
    if kind not in _captured:
        own = [key for key in _recent if key[:2] == (kind, threading.get_ident())]
        if not own:
            raise RuntimeError("attention: make the same call once before a CUDA graph captures it")
        _captured[kind] = _recent.pop(own[-1])
    return _captured[kind]
