"""`Attention` instances for interfaces that have no place to keep one."""

import functools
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

    def make(self, spec: CacheSpec, limits: Limits) -> Attention:
        options = {field.name: getattr(self, field.name) for field in fields(self)}
        return Attention(spec, **options, **limits._asdict())


def shared_attention(spec: CacheSpec, settings: Settings, batch: Limits) -> Attention:
    """An instance that only this thread uses, on the current stream, with room for `batch`."""
    on_gpu = str(spec.device) != "cpu"
    stream = torch.cuda.current_stream(spec.device).cuda_stream if on_gpu else 0
    return _recent(spec, settings, batch.with_room(), (threading.get_ident(), stream))


@functools.lru_cache(maxsize=16)
def _recent(spec: CacheSpec, settings: Settings, limits: Limits, owner: object) -> Attention:
    return settings.make(spec, limits)
