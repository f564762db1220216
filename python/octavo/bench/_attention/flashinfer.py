"""FlashInfer's attention, called as engines call it. Its kernels compile at first use."""

import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from octavo.bench._attention.problem import Attempt, Group, Problem, Way

_Call = Callable[[Sequence[torch.Tensor]], Any]
_Planner = Callable[[Sequence[Group]], _Call]
_WORKSPACE_BYTES = 512 << 20


def ways(problem: Problem, fp8_math: bool) -> dict[str, Way]:
    """One call for the batch, or its decodes in a call of their own.

    `fp8_math` adds the ways that round Q to FP8. That rounding is not timed.
    """
    calls = _Calls(problem)
    decodes = [group for group in problem.groups if group.requests.query_tokens == 1]
    chunks = problem.groups[len(decodes) :]

    def apart(decode: _Planner, prefill: _Planner) -> Way:
        return lambda: calls.attempt(decode(decodes), *([prefill(chunks)] if chunks else []))

    def together(planner: _Planner) -> Way:
        return lambda: calls.attempt(planner(problem.groups))

    found = {"BatchAttention": together(calls.batch_attention), "prefill": together(calls.prefill)}
    scalar_decode = functools.partial(calls.decode, tensor_cores=False)
    decoders: dict[str, _Planner] = {
        "decode": calls.decode,
        "decode without tensor cores": scalar_decode,
    }
    name, prefill = "prefill", functools.partial(calls.prefill, fp8=fp8_math)
    if fp8_math:
        name = "FP8 prefill"
        found[name] = together(prefill)
    if fp8_math or problem.cache[0].element_size() == 2:
        decoders["XQA"] = calls.xqa
    if decodes:
        for first, decode in decoders.items():
            found[f"{first} + {name}" if chunks else first] = apart(decode, prefill)
    return found


class _Calls:
    """Plans calls for runs of a problem's groups. Each writes its rows of one output."""

    def __init__(self, problem: Problem) -> None:
        self._library = importlib.import_module("flashinfer")
        self._problem = problem
        self._out = torch.empty_like(problem.q)
        _, self._page_size, kv_heads, head_dim = problem.cache[0].shape
        self._shape = (problem.q.shape[1], kv_heads, head_dim, self._page_size)

    def attempt(self, *calls: _Call) -> Attempt:
        def run(cache: Sequence[torch.Tensor]) -> None:
            for call in calls:
                call(cache)

        def output() -> torch.Tensor:
            out = self._out.clone()
            self._out.fill_(torch.nan)  # the next attempt must write it all again
            return out

        return Attempt(self._problem.cache, run, output)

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

    def prefill(self, groups: Sequence[Group], fp8: bool = False) -> _Call:
        q, out = self._rows(groups)
        q = q.to(self._problem.cache[0].dtype) if fp8 else q
        wrapper = self._library.BatchPrefillWithPagedKVCacheWrapper(self._workspace(), "NHD")
        wrapper.plan(
            _query_offsets(groups),
            *self._page_table(groups),
            *self._shape,
            causal=True,
            q_data_type=q.dtype,
            kv_data_type=self._problem.cache[0].dtype,
            o_data_type=out.dtype,
        )
        return lambda cache: wrapper.run(q, tuple(cache), out=out)

    def decode(self, groups: Sequence[Group], tensor_cores: bool = True) -> _Call:
        q, out = self._rows(groups)
        wrapper = self._library.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace(), "NHD", use_tensor_cores=tensor_cores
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
