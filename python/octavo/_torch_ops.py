"""`octavo.attention`'s calls as PyTorch operators, which `torch.compile` keeps in its graph.

The cache's tensors are arguments of each operator, so that the compiler orders reads after writes.
"""

from typing import Any

import torch

from octavo import attention
from octavo._tensors import Stream

_CACHE = (
    "Tensor? k_scales, Tensor? v_scales, float k_scale, float v_scale, bool head_major, str? dtype"
)


def append(cache: attention.KvCache, k: Any, v: Any, slots: Any, stream: Stream) -> None:
    _require_current(stream)
    torch.ops.octavo.append(k, v, slots, *_flatten(cache))


def run(
    handle: int,
    cache: attention.KvCache,
    tensors: tuple[Any, ...],
    softmax_scale: float | None,
    allow_padding: bool,
    stream: Stream,
) -> None:
    """`tensors` are q, out, lse, sinks and mask."""
    _require_current(stream)
    torch.ops.octavo.run(handle, *tensors, softmax_scale, allow_padding, *_flatten(cache))


def merge(states: list[tuple[Any, Any]], out: Any, lse: Any, stream: Stream) -> None:
    _require_current(stream)
    torch.ops.octavo.merge([state[0] for state in states], [state[1] for state in states], out, lse)


def _require_current(stream: Stream) -> None:
    if stream is not None:
        raise ValueError("attention: torch.compile runs on the current stream; pass no stream")


def _flatten(cache: attention.KvCache) -> tuple[Any, ...]:
    tensors = [None if isinstance(scale, float) else scale for scale in cache._scales]
    numbers = [scale if isinstance(scale, float) else 1.0 for scale in cache._scales]
    return (*cache._halves, *tensors, *numbers, cache._head_major, cache._dtype)


def _rebuild(*flat: Any) -> attention.KvCache:
    k, v, k_scales, v_scales, k_scale, v_scale, head_major, dtype = flat
    return attention.KvCache(
        k,
        v,
        layout="HND" if head_major else "NHD",
        k_scale=k_scale if k_scales is None else k_scales,
        v_scale=v_scale if v_scales is None else v_scales,
        dtype=dtype,
    )


def _append(k: Any, v: Any, slots: Any, *cache: Any) -> None:
    attention.append(_rebuild(*cache), k, v, slots)


def _run(handle: int, *arguments: Any) -> None:
    q, out, lse, sinks, mask, softmax_scale, allow_padding, *cache = arguments
    attention._instances[handle].run(
        q,
        _rebuild(*cache),
        out,
        lse=lse,
        softmax_scale=softmax_scale,
        allow_padding=allow_padding,
        sinks=sinks,
        mask=mask,
    )


def _merge(outs: list[Any], lses: list[Any], out: Any, lse: Any) -> None:
    attention.merge(zip(outs, lses, strict=True), out, lse=lse)


def _define(name: str, arguments: str, function: Any) -> None:
    tags = (torch.Tag.needs_exact_strides,)
    torch.library.define(f"octavo::{name}", f"({arguments}) -> ()", tags=tags)
    torch.library.impl(f"octavo::{name}", "default", function)
    torch.library.register_fake(f"octavo::{name}", lambda *arguments: None)


_define(
    "append",
    f"Tensor k, Tensor v, Tensor slots, Tensor(a!) k_pages, Tensor(b!) v_pages, {_CACHE}",
    _append,
)
_define(
    "run",
    "SymInt handle, Tensor q, Tensor(a!) out, Tensor(b!)? lse, Tensor? sinks, Tensor? mask, "
    f"float? softmax_scale, bool allow_padding, Tensor k_pages, Tensor v_pages, {_CACHE}",
    _run,
)
_define("merge", "Tensor[] outs, Tensor[] lses, Tensor(a!) out, Tensor(b!)? lse", _merge)
