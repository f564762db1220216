"""Attention over a paged KV cache, for any mix of prompt chunks and decodes.

Tensors are any arrays that support DLPack, and are never copied. A `stream` is a
`torch.cuda.Stream` or the address of a `cudaStream_t`. It defaults to PyTorch's current stream if
the cache is made of PyTorch tensors, and to CUDA's default stream otherwise.
"""

import itertools
import numbers
import re
import sys
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from octavo._core import attention as _native
from octavo._tensors import Stream, Streams, Tensor, empty_like, is_torch, is_traced

__all__ = ["Attention", "CacheSpec", "KvCache", "Plan", "append", "merge"]

Plan = _native.Plan

_T = TypeVar("_T", bound=Tensor)
_Indices = Sequence[int] | Tensor
_CUSTOM_MASKS = (None, "tree", "full")  # in the order of the C++ enum

# A compiled graph can only name an instance by a number.
_instances: "weakref.WeakValueDictionary[int, Attention]" = weakref.WeakValueDictionary()
_handles = itertools.count()


class KvCache:
    """One layer's paged keys and values, in e4m3, e5m2, BF16 or FP16. It keeps its tensors alive.

    Args:
        k, v: [pages, slots, kv_heads, head_dim] for `layout="NHD"`, [pages, kv_heads, slots,
            head_dim] for "HND". They have the same strides, and only `head_dim` must be contiguous.
            Ragged K and V have no pages: [tokens, kv_heads, head_dim], or heads first for "HND".
        k_scale, v_scale: real value = stored value x scale. A number, or a float32 tensor on the
            cache's device, of one element or one for each KV head. A tensor is read at each call.
        dtype: the format that uint8 or uint16 arrays hold, for libraries that lack it: "fp8_e4m3",
            "fp8_e5m2", "bfloat16" or "float16".
    """

    def __init__(
        self,
        k: Tensor,
        v: Tensor,
        *,
        layout: Literal["NHD", "HND"] = "NHD",
        k_scale: float | Tensor = 1.0,
        v_scale: float | Tensor = 1.0,
        dtype: str | None = None,
    ) -> None:
        if layout not in ("NHD", "HND"):
            raise ValueError(f"kv_cache: layout is {layout!r}, but it must be 'NHD' or 'HND'")
        if dtype is not None and not isinstance(dtype, str):
            raise TypeError(f"kv_cache: dtype must be a name such as 'fp8_e4m3', not {dtype!r}")
        self._halves = (k, v)
        self._scales = [_scale(k_scale), _scale(v_scale)]
        self._head_major = layout == "HND"
        self._dtype = dtype
        self._native: _native.KvCache | None = None
        if not is_traced():
            self._borrow()

    def _borrow(self) -> _native.KvCache:
        (k, v), (k_scale, v_scale) = self._halves, self._scales
        self._native = _native.KvCache(k, v, self._head_major, k_scale, v_scale, self._dtype)
        self._streams: Streams = Streams(self._native.spec.cuda_index, is_torch(self._halves[0]))
        return self._native

    def __repr__(self) -> str:
        return f"KvCache({_native_cache(self).spec})"


@dataclass(frozen=True, kw_only=True)
class CacheSpec:
    """Stands for a cache that is not at hand when an `Attention` is made. The number of pages stays
    open: each `run` checks its cache against the plan.

    Args:
        device: "cpu", "cuda:N", or a `torch.device` that prints so.
        dtype: "fp8_e4m3", "fp8_e5m2", "bfloat16" or "float16".
        page_size: 0 for ragged K and V.
    """

    device: object
    dtype: str
    page_size: int
    num_kv_heads: int
    head_dim: int

    def _to_native(self) -> _native.CacheSpec:
        device = re.fullmatch(r"cpu|cuda:(\d{1,4})", str(self.device))
        if device is None:
            raise ValueError(f"attention: device is {self.device!r}, not 'cpu' or 'cuda:N'")
        return _native.CacheSpec(
            int(device[1]) if device[1] else None,
            str(self.dtype),
            _int32("page_size", self.page_size),
            _int32("num_kv_heads", self.num_kv_heads),
            _int32("head_dim", self.head_dim),
        )


def append(cache: KvCache, k: Tensor, v: Tensor, slots: Tensor, *, stream: Stream = None) -> None:
    """Quantises new keys and values into the cache: divides by the scale, rounds and saturates.

    Args:
        k, v: [tokens, kv_heads, head_dim] in BF16, FP16 or FP32.
        slots: int64 [tokens] on the cache's device, each `page * page_size + slot`. A negative one
            is skipped. One past the cache's end is an error on the CPU, and skipped on a GPU.
    """
    if is_traced():
        from octavo import _torch_ops

        return _torch_ops.append(cache, k, v, slots, stream)
    native = _native_cache(cache)
    _native.append(native, k, v, slots, cache._streams.choose(stream))


def merge(
    states: Iterable[tuple[_T, Tensor]],
    out: _T | None = None,
    *,
    lse: Tensor | None = None,
    stream: Stream = None,
) -> _T:
    """Combines attention over disjoint shares of the keys into attention over them all.

    Args:
        states: 1 to 32 pairs of `out` and `lse`, as `Attention.run` wrote them.
        out, lse: receive the result, and may be those of one of the states.
    """
    parts = list(states)
    if not parts:
        raise ValueError("attention.merge: there are no states")
    if out is None:
        out = empty_like(parts[0][0], "attention.merge")
    if is_traced():
        from octavo import _torch_ops

        _torch_ops.merge(parts, out, lse, stream)
        return out
    _native.merge(
        [(values, sums) for values, sums in parts],
        out,
        lse,
        lambda cuda_index: Streams(cuda_index, is_torch(out)).choose(stream),
    )
    return out


class Attention:
    """Plan once a step, then run once a layer. An instance serves one stream at a time.

    Query token j of q, in a request with kv keys, stands at position kv - q + j. A key's score is
    softmax_scale x q.k, then capped, then biased.

    Args:
        cache: any of the caches to run on; they must agree in shape, format and device. Or a
            `CacheSpec`; then the default stream is PyTorch's current one, if PyTorch is imported.
        num_heads: query heads, a multiple of the cache's KV heads.
        causal: a token sees no key past its position.
        window: if positive, a token sees no key at or before `position - window`.
        soft_cap: if positive, a score s becomes soft_cap x tanh(s / soft_cap).
        alibi_slopes: one for each query head. A score falls by slope x |position - key|.
        custom_mask: what the columns of `run`'s `mask` stand for. "full": the request's keys.
            "tree": its query tokens, and the keys before those are not masked.
        allow_splits: a GPU may share one tile's keys among several thread blocks.
        math: "fast" may multiply prompt chunks in FP8; `kernels` says if it does.
        kernels: "reference" runs plain double-precision loops on the CPU, to test against.
        max_requests, max_query_tokens, max_page_ids: the largest batch that `plan` accepts.
        max_cascade_tokens: the most query tokens in a batch that has `shared_pages`. With
            `common_pages`, requests past this many tokens share nothing.
        batch_invariant: a token's result has the same bits in any batch and any chunk, on a GPU as
            it always has on the CPU. It excludes fast math.
    """

    def __init__(
        self,
        cache: KvCache | CacheSpec,
        *,
        num_heads: int,
        causal: bool = True,
        window: int = 0,
        soft_cap: float = 0.0,
        alibi_slopes: Iterable[float] | None = None,
        custom_mask: Literal["tree", "full"] | None = None,
        allow_splits: bool = True,
        math: Literal["exact", "fast"] = "exact",
        kernels: Literal["automatic", "reference"] = "automatic",
        max_requests: int = _native.MAX_REQUESTS,
        max_query_tokens: int = _native.MAX_QUERY_TOKENS,
        max_page_ids: int = _native.MAX_PAGE_IDS,
        max_cascade_tokens: int = 0,
        batch_invariant: bool = False,
    ) -> None:
        if math not in ("exact", "fast"):
            raise ValueError(f"attention: math is {math!r}, not 'exact' or 'fast'")
        if kernels not in ("automatic", "reference"):
            raise ValueError(f"attention: kernels is {kernels!r}, not 'automatic' or 'reference'")
        if custom_mask not in _CUSTOM_MASKS:
            raise ValueError(f"attention: custom_mask is {custom_mask!r}, not 'tree' or 'full'")
        if not isinstance(soft_cap, numbers.Real):
            raise TypeError(f"attention: soft_cap must be a number, but it is {soft_cap!r}")
        if isinstance(cache, CacheSpec):
            spec = cache._to_native()
            self._streams: Streams = Streams(spec.cuda_index, "torch" in sys.modules)
        else:
            spec = _native_cache(cache).spec
            self._streams = cache._streams
        self._native: _native.Attention = _native.Attention(
            spec,
            _int32("num_heads", num_heads),
            bool(causal),
            _int32("window", window),
            float(soft_cap),
            [] if alibi_slopes is None else [float(slope) for slope in alibi_slopes],
            _CUSTOM_MASKS.index(custom_mask),
            bool(allow_splits),
            math == "fast",
            kernels == "reference",
            _int32("max_requests", max_requests),
            _int32("max_query_tokens", max_query_tokens),
            _int32("max_page_ids", max_page_ids),
            _int32("max_cascade_tokens", max_cascade_tokens),
            bool(batch_invariant),
        )
        self._read_in_place: tuple[Tensor | None, ...] = ()
        self._handle: int = next(_handles)
        _instances[self._handle] = self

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
        shared_pages: int = 0,
        stream: Stream = None,
    ) -> Plan:
        """Validates a batch and balances its work. Later runs follow it, graph replays included.

        Each argument is a list, or an int32 or int64 array in host memory, and is copied.

        Args:
            query_offsets: [requests + 1], from 0; request i owns the rows from offset i to i + 1.
            kv_lengths: [requests]; the tokens in the cache, the query tokens included.
            page_offsets: [requests + 1]; where each request's pages start and end in `page_ids`.
            shared_pages: every request starts with the same this many pages, full and before its
                query tokens, and a GPU reads them once for the whole batch.
        """
        return self._native.plan(
            query_offsets,
            kv_lengths,
            page_offsets,
            page_ids,
            _int32("shared_pages", shared_pages),
            self._streams.choose(stream),
        )

    def plan_ragged(
        self,
        query_offsets: _Indices,
        kv_offsets: _Indices,
        kv_lengths: _Indices = (),
        *,
        stream: Stream = None,
    ) -> Plan:
        """`plan` for ragged K and V.

        Args:
            kv_offsets: [requests + 1]; request i owns the rows of K and V from offset i to i + 1.
            kv_lengths: [requests], if only so many of each request's first rows are its keys.
        """
        return self._native.plan_ragged(
            query_offsets,
            kv_offsets,
            kv_lengths,
            self._streams.choose(stream),
        )

    def plan_on_device(
        self,
        query_offsets: Tensor,
        kv_lengths: Tensor | None = None,
        page_ids: Tensor | None = None,
        *,
        page_offsets: Tensor | None = None,
        table_rows: Tensor | None = None,
        kv_offsets: Tensor | None = None,
        common_pages: Tensor | None = None,
        num_pages: int | None = None,
        query_tokens: int | None = None,
        mask_columns: int = 0,
        stream: Stream = None,
    ) -> None:
        """`plan` for int32 arrays on the cache's device. Never waits, and can be captured.

        Runs accept padding rows, and read `page_ids` or `kv_offsets` in place. If the batch is
        malformed, they do nothing until the next plan, and `check` says why.

        Args:
            page_ids: a padded table [rows, columns], or a list with `page_offsets`. Entries past
                a request's last key, or wholly behind its window, are never read.
            table_rows: [requests], if request i does not have row i of the table.
            kv_offsets: for ragged K and V, in place of pages. `kv_lengths` is then optional.
            common_pages: [requests]; a request's first so many pages are also the first of the
                request before it. A GPU reads them once for such neighbours, where that pays.
            num_pages: the pages, or ragged rows, that each run's cache has at least. Needed if the
                instance was made from a `CacheSpec` or from ragged K and V.
            query_tokens: the rows that each run's `q` has at least. Without it, a GPU leaves out
                the query tokens that `q` does not have.
            mask_columns: the columns that each run's `mask` has at least.
        """
        self._native.plan_on_device(
            query_offsets,
            kv_lengths,
            page_ids,
            page_offsets,
            table_rows,
            kv_offsets,
            common_pages,
            None if num_pages is None else _int32("num_pages", num_pages),
            None if query_tokens is None else _int32("query_tokens", query_tokens),
            _int32("mask_columns", mask_columns),
            self._streams.choose(stream),
        )
        self._read_in_place = (page_ids, kv_offsets)

    def check(self) -> None:
        """Raises `ValueError` for the first malformed batch that `plan_on_device` has found since
        the last call. Never waits: synchronise first, to hear of every plan queued so far."""
        self._native.check()

    def run(
        self,
        q: _T,
        cache: KvCache,
        out: _T | None = None,
        *,
        lse: Tensor | None = None,
        softmax_scale: float | None = None,
        allow_padding: bool = False,
        sinks: Tensor | None = None,
        mask: Tensor | None = None,
        stream: Stream = None,
    ) -> _T:
        """Returns `out` = softmax(scale x q K^T) V. Never waits for a GPU, and can be captured.

        Args:
            q: [tokens, heads, head_dim] in BF16, FP16 or e4m3; on the CPU, FP32 too.
            out: like `q`, but never FP8. If absent, `q`'s library allocates it; PyTorch's e4m3
                gives BF16. A row that sees no key gives 0.
            lse: float32 [tokens, heads], to receive the natural log-sum-exp of each row's scores.
            softmax_scale: 1 / sqrt(head_dim) if absent.
            allow_padding: accepts rows past the plan's tokens, and neither reads nor writes them.
            sinks: float32 [heads]. Each row's softmax and LSE count in its head's sink, as the
                final score of one more key whose value is 0.
            mask: with `custom_mask`, bool [tokens, columns]: true where the token may see the key.
        """
        if out is None:
            out = empty_like(q, "attention.run")
        if is_traced():
            from octavo import _torch_ops

            tensors = (q, out, lse, sinks, mask)
            _torch_ops.run(self._handle, cache, tensors, softmax_scale, allow_padding, stream)
            return out
        self._native.run(
            q,
            _native_cache(cache),
            out,
            lse,
            sinks,
            mask,
            softmax_scale,
            allow_padding,
            self._streams.choose(stream),
        )
        return out


def _native_cache(cache: KvCache) -> _native.KvCache:
    if not isinstance(cache, KvCache):
        raise TypeError(f"attention: cache is a {type(cache).__name__}; wrap it as KvCache(k, v)")
    return cache._native or cache._borrow()


def _scale(scale: float | Tensor) -> float | Tensor:
    return float(scale) if isinstance(scale, (float, numbers.Real)) else scale


def _int32(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"attention: {name} must be an int, but it is {value!r}")
    if abs(int(value)) >= 2**31:
        raise ValueError(f"attention: {name} is {value}, which is past int32")
    return int(value)
