"""A workload as PyTorch tensors, for the peers."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from octavo.bench._attention.workloads import Requests, Workload

_FORMATS = {"fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
_SAMPLED_TOKENS = 8


@dataclass(frozen=True)
class Attempt:
    """Planned calls for a problem. Only `run` is timed, each time on another copy of `cache`."""

    cache: Sequence[torch.Tensor]
    run: Callable[[Sequence[torch.Tensor]], None]
    output: Callable[[], torch.Tensor]
    """Of the latest run: [tokens, heads, head_dim]."""


Way = Callable[[], Attempt]
"""Plans one way to run a problem, or raises whatever its library does to refuse it."""


@dataclass(frozen=True)
class Group:
    """Equal requests."""

    requests: Requests
    rows: slice
    """Their tokens in q."""
    pages: torch.Tensor
    """int32 [requests, pages of each]."""


class Problem:
    """Normal BF16 queries over an NHD cache of shuffled pages. Decodes come first."""

    def __init__(
        self, workload: Workload, cache_dtype: str, head_dim: int, page_size: int, device: str
    ) -> None:
        generator = torch.Generator(device).manual_seed(0)
        requests = sorted(workload.requests, key=lambda r: r.query_tokens > 1)
        counts = [r.copies * -(-r.kv_tokens // page_size) for r in requests]
        ids = torch.randperm(sum(counts), generator=generator, device=device, dtype=torch.int32)
        self.groups: list[Group] = []
        tokens = 0
        for row, pages in zip(requests, ids.split(counts), strict=True):
            first, tokens = tokens, tokens + row.copies * row.query_tokens
            self.groups.append(Group(row, slice(first, tokens), pages.view(row.copies, -1)))

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)

        dtype = getattr(torch, _FORMATS.get(cache_dtype, cache_dtype))
        self.q = normal(tokens, workload.heads, head_dim)
        self.cache = [
            normal(len(ids), page_size, workload.kv_heads, head_dim).to(dtype) for _ in "KV"
        ]

    def gather(self, pages: torch.Tensor, keys: int) -> list[torch.Tensor]:
        """The first keys, and values, in each row of `pages`: [rows, kv_heads, keys, head_dim]."""
        return [
            half.view(torch.uint8)[pages].view(half.dtype).flatten(1, 2)[:, :keys].transpose(1, 2)
            for half in self.cache
        ]

    def error_of(self, out: torch.Tensor) -> float:
        """Relative L2 against float32 on the same stored cache, over seeded query tokens."""
        draw = random.Random(0)
        actual, expected = [], []
        for sample in range(_SAMPLED_TOKENS):
            group = self.groups[sample * len(self.groups) // _SAMPLED_TOKENS]
            row = draw.randrange(group.rows.start, group.rows.stop)
            actual.append(out[row].float())
            expected.append(self._attend(group, row))
        truth = torch.stack(expected)
        return float((torch.stack(actual) - truth).norm() / truth.norm())

    def _attend(self, group: Group, row: int) -> torch.Tensor:
        _, query_tokens, kv_tokens = group.requests
        request, token = divmod(row - group.rows.start, query_tokens)
        seen = kv_tokens - query_tokens + token + 1
        k, v = (half[0].float() for half in self.gather(group.pages[request : request + 1], seen))
        q = self.q[row].float().view(len(k), -1, k.shape[-1])
        return ((q @ k.mT * k.shape[-1] ** -0.5).softmax(-1) @ v).flatten(0, 1)
