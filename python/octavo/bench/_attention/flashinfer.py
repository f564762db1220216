"""FlashInfer's attention, called as engines call it. Its kernels compile at first use."""

import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from octavo.bench._attention.problem import Attempt, Group, Problem

_Call = Callable[[Sequence[torch.Tensor]], Any]
_WORKSPACE_BYTES = 512 << 20


def attempts(problem: Problem, fp8_math: bool) -> list[Attempt]:
    """One call for the batch, or its decodes in a call of their own.

    With `fp8_math`, those ways are tried too. Their rounding of Q to FP8 is not timed.
    """
    calls = _Calls(problem)
    decodes, chunks = _split(problem)
    ways = [{"BatchAttention": calls.batch_attention(problem.groups)}]
    maths = [("decode", calls.decode, "prefill", problem.q.dtype)]
    if fp8_math:
        maths.append(("XQA", calls.xqa, "FP8 prefill", problem.cache[0].dtype))
    for decode_name, decode, prefill_name, query_dtype in maths:
        ways.append({prefill_name: calls.prefill(problem.groups, query_dtype)})
        if decodes:
            rest = {prefill_name: calls.prefill(chunks, query_dtype)} if chunks else {}
            ways.append({decode_name: decode(decodes), **rest})
    return [calls.attempt(way) for way in ways]


def _split(problem: Problem) -> tuple[list[Group], list[Group]]:
    decodes = [group for group in problem.groups if group.requests.query_tokens == 1]
    return decodes, problem.groups[len(decodes) :]


class _Calls:
    """Plans calls for runs of a problem's groups. Each writes its rows of one output."""

    def __init__(self, problem: Problem) -> None:
        self._library = importlib.import_module("flashinfer")
        self._problem = problem
        self._out = torch.empty_like(problem.q)
        _, self._page_size, kv_heads, head_dim = problem.cache[0].shape
        self._shape = (problem.q.shape[1], kv_heads, head_dim, self._page_size)

    def attempt(self, calls: dict[str, _Call]) -> Attempt:
        def run(cache: Sequence[torch.Tensor]) -> None:
            for call in calls.values():
                call(cache)

        def output() -> torch.Tensor:
            out = self._out.clone()
            self._out.fill_(torch.nan)  # the next attempt must write it all again
            return out

        return Attempt(" + ".join(calls), self._problem.cache, run, output)

    def batch_attention(self, groups: Sequence[Group]) -> _Call:
        q, out = self._rows(groups)
        heads, kv_heads, head_dim, page_size = self._shape
        lengths = _each_request(groups, lambda group: group.requests.kv_tokens)
        wrapper = self._library.BatchAttention("NHD")
        wrapper.plan(
            _query_offsets(groups),
            *self._page_table(groups)[:2],
            torch.tensor(lengths, dtype=torch.int32),
            *(heads, kv_heads, head_dim, head_dim, page_size),
            causal=True,
            q_data_type=q.dtype,
            kv_data_type=self._problem.cache[0].dtype,
        )
        return lambda cache: wrapper.run(q, tuple(cache), out=out)

    def prefill(self, groups: Sequence[Group], query_dtype: torch.dtype) -> _Call:
        q, out = self._rows(groups)
        q = q.to(query_dtype)
        wrapper = self._library.BatchPrefillWithPagedKVCacheWrapper(self._workspace(), "NHD")
        wrapper.plan(
            _query_offsets(groups),
            *self._page_table(groups),
            *self._shape,
            causal=True,
            q_data_type=query_dtype,
            kv_data_type=self._problem.cache[0].dtype,
            o_data_type=out.dtype,
        )
        return lambda cache: wrapper.run(q, tuple(cache), out=out)

    def decode(self, groups: Sequence[Group]) -> _Call:
        q, out = self._rows(groups)
        wrapper = self._library.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace(), "NHD", use_tensor_cores=True
        )
        wrapper.plan(
            *self._page_table(groups),
            *self._shape,
            q_data_type=q.dtype,
            kv_data_type=self._problem.cache[0].dtype,
        )
        return lambda cache: wrapper.run(q, tuple(cache), out=out)

    def xqa(self, groups: Sequence[Group]) -> _Call:
        q, out = self._rows(groups)
        lengths = _each_request(groups, lambda group: group.requests.kv_tokens)
        width = max(group.pages.shape[1] for group in groups)
        padded = [torch.nn.functional.pad(g.pages, (0, width - g.pages.shape[1])) for g in groups]
        arguments = (
            self._workspace(),
            torch.cat(padded),
            torch.tensor(lengths, dtype=torch.int32, device=q.device),
            max(lengths),
        )
        return lambda cache: self._library.decode.xqa_batch_decode_with_kv_cache(
            q, tuple(cache), *arguments, bmm1_scale=q.shape[-1] ** -0.5, out=out
        )

    def _rows(self, groups: Sequence[Group]) -> tuple[torch.Tensor, torch.Tensor]:
        rows = slice(groups[0].rows.start, groups[-1].rows.stop)
        return self._problem.q[rows], self._out[rows]

    def _workspace(self) -> torch.Tensor:
        return self._out.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8)

    def _page_table(self, groups: Sequence[Group]) -> list[torch.Tensor]:
        """Each request's offset among the page ids, the ids, and the keys in its last page."""
        last = _each_request(groups, lambda g: (g.requests.kv_tokens - 1) % self._page_size + 1)
        return [
            _offsets(_each_request(groups, lambda group: group.pages.shape[1])),
            torch.cat([group.pages.flatten() for group in groups]),
            torch.tensor(last, dtype=torch.int32),
        ]


def _each_request(groups: Sequence[Group], value: Callable[[Group], int]) -> list[int]:
    return [value(group) for group in groups for _ in range(group.requests.copies)]


def _query_offsets(groups: Sequence[Group]) -> torch.Tensor:
    return _offsets(_each_request(groups, lambda group: group.requests.query_tokens))


def _offsets(sizes: Sequence[int]) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32)
