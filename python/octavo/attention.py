"""Attention over a paged KV cache, for any mix of prompt chunks and decodes.

Tensors are any arrays that support DLPack, and are never copied. A `stream` is a
`torch.cuda.Stream` or the address of a `cudaStream_t`. It defaults to PyTorch's current stream if
the cache is made of PyTorch tensors, and to CUDA's default stream otherwise.
"""

import numbers
import sys
from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeVar

from octavo._core import attention as _native

__all__ = ["Attention", "KvCache", "Plan", "append"]

Plan = _native.Plan


class _Tensor(Protocol):
    def __dlpack__(self) -> Any: ...


class _TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


_T = TypeVar("_T", bound=_Tensor)
_Indices = Sequence[int] | _Tensor
_Stream = int | _TorchStream | None


class KvCache:
    """One layer's paged keys and values, in e4m3, e5m2, BF16 or FP16. It keeps its tensors alive.

    Args:
        k, v: [pages, slots, kv_heads, head_dim] for `layout="NHD"`, [pages, kv_heads, slots,
            head_dim] for "HND". They have the same strides, and only `head_dim` must be contiguous.
        k_scale, v_scale: real value = stored value x scale. A number, or a float32 tensor on the
            cache's device, of one element or one for each KV head. A tensor is read at each call.
        dtype: the format that uint8 or uint16 arrays hold, for libraries that lack it: "fp8_e4m3",
            "fp8_e5m2", "bfloat16" or "float16".
    """

    def __init__(
        self,
        k: _Tensor,
        v: _Tensor,
        *,
        layout: Literal["NHD", "HND"] = "NHD",
        k_scale: float | _Tensor = 1.0,
        v_scale: float | _Tensor = 1.0,
        dtype: str | None = None,
    ) -> None:
        if layout not in ("NHD", "HND"):
            raise ValueError(f"kv_cache: layout is {layout!r}, but it must be 'NHD' or 'HND'")
        if dtype is not None and not isinstance(dtype, str):
            raise TypeError(f"kv_cache: dtype must be a name such as 'fp8_e4m3', not {dtype!r}")
        scales = [
            float(s) if isinstance(s, numbers.Real) else _export(s) for s in (k_scale, v_scale)
        ]
        self._native = _native.KvCache(
            _export(k), _export(v), layout == "HND", scales[0], scales[1], dtype
        )
        self._streams = _Streams(self._native.cuda_index, _is_torch(k))

    def __repr__(self) -> str:
        return f"KvCache({self._native})"


def append(
    cache: KvCache, k: _Tensor, v: _Tensor, slots: _Tensor, *, stream: _Stream = None
) -> None:
    """Quantises new keys and values into the cache: divides by the scale, rounds and saturates.

    Args:
        k, v: [tokens, kv_heads, head_dim] in BF16, FP16 or FP32.
        slots: int64 [tokens] on the cache's device, each `page * page_size + slot`. A negative one
            is skipped. One past the cache's end is an error on the CPU, and skipped on a GPU.
    """
    native = _native_cache(cache)
    _native.append(native, _export(k), _export(v), _export(slots), cache._streams.choose(stream))


class Attention:
    """Plan once a step, then run once a layer. An instance serves one stream at a time.

    Query token j of q, in a request with kv keys, stands at position kv - q + j.

    Args:
        cache: any of the caches to run on; they must agree in shape, format and device.
        num_heads: query heads, a multiple of the cache's KV heads.
        causal: a token sees no key past its position.
        window: if positive, a token sees no key at or before `position - window`.
        allow_splits: a GPU may share one tile's keys among several thread blocks.
        math: "fast" may multiply prompt chunks in FP8; `kernels` says if it does.
        kernels: "reference" runs plain double-precision loops on the CPU, to test against.
        max_requests, max_query_tokens, max_page_ids: the largest batch that `plan` accepts.
    """

    def __init__(
        self,
        cache: KvCache,
        *,
        num_heads: int,
        causal: bool = True,
        window: int = 0,
        allow_splits: bool = True,
        math: Literal["exact", "fast"] = "exact",
        kernels: Literal["automatic", "reference"] = "automatic",
        max_requests: int = _native.MAX_REQUESTS,
        max_query_tokens: int = _native.MAX_QUERY_TOKENS,
        max_page_ids: int = _native.MAX_PAGE_IDS,
    ) -> None:
        if math not in ("exact", "fast"):
            raise ValueError(f"attention: math is {math!r}, not 'exact' or 'fast'")
        if kernels not in ("automatic", "reference"):
            raise ValueError(f"attention: kernels is {kernels!r}, not 'automatic' or 'reference'")
        self._native = _native.Attention(
            _native_cache(cache),
            _int32("num_heads", num_heads),
            bool(causal),
            _int32("window", window),
            bool(allow_splits),
            math == "fast",
            kernels == "reference",
            _int32("max_requests", max_requests),
            _int32("max_query_tokens", max_query_tokens),
            _int32("max_page_ids", max_page_ids),
        )
        self._streams = cache._streams

    @property
    def kernels(self) -> str:
        """The kernels that run, such as "cpu avx2"."""
        return self._native.kernels

    @property
    def workspace_bytes(self) -> int:
        """The GPU memory that this instance holds, fixed when it is made; 0 on the CPU."""
        return self._native.workspace_bytes

    def plan(
        self,
        query_offsets: _Indices,
        kv_lengths: _Indices,
        page_offsets: _Indices,
        page_ids: _Indices,
        *,
        stream: _Stream = None,
    ) -> Plan:
        """Validates a batch and balances its work. Later runs follow it, graph replays included.

        Each argument is a list, or an int32 or int64 array in host memory, and is copied.

        Args:
            query_offsets: [requests + 1], from 0; request i owns the rows from offset i to i + 1.
            kv_lengths: [requests]; the tokens in the cache, the query tokens included.
            page_offsets: [requests + 1]; where each request's pages start and end in `page_ids`.
        """
        return self._native.plan(
            _export(query_offsets),
            _export(kv_lengths),
            _export(page_offsets),
            _export(page_ids),
            self._streams.choose(stream),
        )

    def run(
        self,
        q: _T,
        cache: KvCache,
        out: _T | None = None,
        *,
        lse: _Tensor | None = None,
        softmax_scale: float | None = None,
        allow_padding: bool = False,
        stream: _Stream = None,
    ) -> _T:
        """Returns `out` = softmax(scale x q K^T) V. Never waits for a GPU, and can be captured.

        Args:
            q: [tokens, heads, head_dim] in BF16, FP16 or e4m3; on the CPU, FP32 too.
            out: like `q`, but never FP8. If absent, `q`'s library allocates it; PyTorch's e4m3
                gives BF16. A row that sees no key gives 0.
            lse: float32 [tokens, heads], to receive the natural log-sum-exp of each row's scores.
            softmax_scale: 1 / sqrt(head_dim) if absent.
            allow_padding: accepts rows past the plan's tokens, and neither reads nor writes them.
        """
        if out is None:
            out = _empty_like(q)
        self._native.run(
            _export(q),
            _native_cache(cache),
            _export(out),
            _export(lse),
            softmax_scale,
            allow_padding,
            self._streams.choose(stream),
        )
        return out


class _Streams:
    """Finds the stream for calls on one cache's device."""

    def __init__(self, cuda_index: int | None, from_torch: bool) -> None:
        self._cuda_index = cuda_index
        self._follows_torch = from_torch and cuda_index is not None

    def choose(self, stream: _Stream) -> int:
        if stream is None:
            if not self._follows_torch:
                return 0
            stream = sys.modules["torch"].cuda.current_stream(self._cuda_index)
        elif self._cuda_index is None:
            raise ValueError("attention: a stream was given, but the cache is on the CPU")
        address = getattr(stream, "cuda_stream", stream)
        if not isinstance(address, int) or address < 0:
            raise TypeError(f"attention: stream is {stream!r}, not a CUDA stream or its address")
        return address


def _is_torch(tensor: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def _export(tensor: object) -> object:
    """PyTorch's own exporter is several times quicker than its `__dlpack__` method."""
    return sys.modules["torch"].to_dlpack(tensor) if _is_torch(tensor) else tensor


def _empty_like(q: Any) -> Any:
    if _is_torch(q):
        torch = sys.modules["torch"]
        fp8 = q.dtype == torch.float8_e4m3fn
        return q.new_empty(q.shape, dtype=torch.bfloat16 if fp8 else q.dtype)
    if hasattr(q, "__array_namespace__"):
        return q.__array_namespace__().empty(q.shape, dtype=q.dtype, device=q.device)
    raise TypeError(f"attention.run: cannot make an output like a {type(q).__name__}; pass out")


def _native_cache(cache: KvCache) -> _native.KvCache:
    if not isinstance(cache, KvCache):
        raise TypeError(f"attention: cache is a {type(cache).__name__}; wrap it as KvCache(k, v)")
    return cache._native


def _int32(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"attention: {name} must be an int, but it is {value!r}")
    if abs(int(value)) >= 2**31:
        raise ValueError(f"attention: {name} is {value}, which is past int32")
    return int(value)
