"""FlashInfer's calls, made as engines make them. Its kernels compile at first use."""

import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from octavo.bench._attention.problem import Attempt, Group, Problem

Call = Callable[[Any], Any]
"""Takes the cache: a pair of K and V, or one tensor of [pages, 2, ...]."""
_WORKSPACE_BYTES = 512 << 20


class Calls:
    """Plans calls for runs of a problem's groups. Each writes its rows of one output."""

    def __init__(self, problem: Problem) -> None:
        self._library = importlib.import_module("flashinfer")
        self._problem = problem
        self._out = torch.empty_like(problem.q)
        _, self._page_size, kv_heads, head_dim = problem.cache[0].shape
        self._shape = (problem.q.shape[1], kv_heads, head_dim, self._page_size)

    def attempt(self, *calls: Call, stacked: bool = False) -> Attempt:
        """If `stacked`, each page's K and V lie together in one tensor."""
        tensors = self._problem.cache
        if stacked:
            pages = torch.stack([half.view(torch.uint8) for half in tensors], dim=1)
            tensors = [pages.view(tensors[0].dtype)]

        def run(cache: Sequence[torch.Tensor]) -> None:
            for call in calls:
                call(cache[0] if stacked else tuple(cache))

        def output() -> torch.Tensor:
            out = self._out.clone()
            self._out.fill_(torch.nan)  # the next attempt must write it all again
            return out

        return Attempt(tensors, run, output)

    def batch_attention(self, groups: Sequence[Group]) -> Call:
        q, out = self._rows(groups)
        heads, kv_heads, head_dim, page_size = self._shape
        lengths = _each_request(groups, lambda group: group.requests.kv_tokens)
        wrapper = self._library.BatchAttention("NHD", q.device)
        wrapper.plan(
            _query_offsets(groups),
            *self._page_table(groups)[:2],
            torch.tensor(lengths, dtype=torch.int32),
            *(heads, kv_heads, head_dim, head_dim, page_size),
            causal=True,
            q_data_type=q.dtype,
            kv_data_type=self._problem.cache[0].dtype,
        )
        return lambda cache: wrapper.run(q, cache, out=out)

    def prefill(self, groups: Sequence[Group], fp8: bool = False, backend: str = "auto") -> Call:
        q, out = self._rows(groups)
        q = q.to(self._problem.cache[0].dtype) if fp8 else q
        wrapper = self._library.BatchPrefillWithPagedKVCacheWrapper(
            self._workspace(), "NHD", backend=backend
        )
        wrapper.plan(
            _query_offsets(groups),
            *self._page_table(groups),
            *self._shape,
            causal=True,
            q_data_type=q.dtype,
            kv_data_type=self._problem.cache[0].dtype,
            o_data_type=out.dtype,
        )
        return lambda cache: wrapper.run(q, cache, out=out)

    def decode(self, groups: Sequence[Group], tensor_cores: bool = True) -> Call:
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
        return lambda cache: wrapper.run(q, cache, out=out)

    def xqa(self, groups: Sequence[Group]) -> Call:
        """For requests that all have the same few query tokens."""
        q, out = self._rows(groups)
        table, lengths, longest = _padded_table(groups)
        tokens = groups[0].requests.query_tokens
        options: dict[str, Any] = {"bmm1_scale": q.shape[-1] ** -0.5, "out": out}
        if tokens > 1:
            options["q_len_per_req"] = tokens
            options["mask"] = _causal_bits(len(table), tokens, q.device)
            options["out"] = out.unflatten(0, (-1, tokens))
        arguments = (self._workspace(), table, lengths, longest)
        attend = self._library.decode.xqa_batch_decode_with_kv_cache
        return lambda cache: attend(q, cache, *arguments, **options)

    def fmha_v2(self, groups: Sequence[Group]) -> Call:
        """TensorRT-LLM's kernel. Q must have the cache's type, and the cache be one tensor."""
        q, out = self._rows(groups)
        q = q.to(self._problem.cache[0].dtype)
        table, lengths, longest = _padded_table(groups)
        options = {
            "workspace_buffer": self._workspace(),
            "seq_lens": lengths,
            "max_q_len": max(group.requests.query_tokens for group in groups),
            "max_kv_len": longest,
            "bmm1_scale": q.shape[-1] ** -0.5,
            "bmm2_scale": 1.0,
            "batch_size": len(table),
            "cum_seq_lens_q": _query_offsets(groups).to(q.device),
            "cum_seq_lens_kv": _offsets(lengths.tolist()).to(q.device),
            "block_tables": table,
            "out": out,
        }
        attend = self._library.prefill.trtllm_fmha_v2_prefill
        return lambda cache: attend((q, cache), "Q_PAGED_KV_NHD", **options)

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


def _padded_table(groups: Sequence[Group]) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Each request's page ids and its number of keys, on their device, and the most keys."""
    lengths = _each_request(groups, lambda group: group.requests.kv_tokens)
    width = max(group.pages.shape[1] for group in groups)
    padded = [torch.nn.functional.pad(g.pages, (0, width - g.pages.shape[1])) for g in groups]
    table = torch.cat(padded)
    return table, table.new_tensor(lengths), max(lengths)


def _causal_bits(requests: int, tokens: int, device: torch.device) -> torch.Tensor:
    """uint16 [requests, tokens, 2]: bit j of a row is set if it sees query token j."""
    rows = torch.tensor([(2 << row) - 1 for row in range(tokens)], dtype=torch.int32, device=device)
    return rows[:, None].repeat(requests, 1, 1).view(torch.uint16)


def _each_request(groups: Sequence[Group], value: Callable[[Group], int]) -> list[int]:
    return [value(group) for group in groups for _ in range(group.requests.copies)]


def _query_offsets(groups: Sequence[Group]) -> torch.Tensor:
    return _offsets(_each_request(groups, lambda group: group.requests.query_tokens))


def _offsets(sizes: Sequence[int]) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32)
