"""cuDNN's attention, through PyTorch.

PyTorch's call takes neither pages nor FP8, so it gets dense BF16 copies of the keys and values,
once for each group of equal requests. Its causal mask suits only a whole prompt, so a chunk is
two calls: over the earlier keys, and over its own. Their merge is not timed.
"""

from collections.abc import Sequence

import torch

from octavo.bench._attention.problem import Attempt, Group, Problem, Way


def version() -> str:
    number = torch.backends.cudnn.version() or 0
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def ways(problem: Problem) -> dict[str, Way]:
    """With query heads packed into rows, so that each key is read once, and without."""
    return {
        "packed rows": lambda: _attempt(problem, True),
        "plain": lambda: _attempt(problem, False),
    }


def _attempt(problem: Problem, packed: bool) -> Attempt:
    groups = [_calls_for(problem, group, packed) for group in problem.groups]
    calls = [call for group in groups for call in group]

    def run(cache: Sequence[torch.Tensor]) -> None:
        for call, k, v in zip(calls, cache[::2], cache[1::2], strict=True):
            call.run(k, v)

    def output() -> torch.Tensor:
        return torch.cat([_merge(group) for group in groups])

    cache = [half for call in calls for half in call.cache]
    return Attempt(cache, run, output)


class _Call:
    """If `packed` and without a mask, the query heads of one KV head become rows."""

    def __init__(
        self, q: torch.Tensor, cache: Sequence[torch.Tensor], causal: bool, packed: bool
    ) -> None:
        self.cache = [half.bfloat16().contiguous() for half in cache]
        self._shape = q.shape  # [requests, heads, tokens, head_dim]
        self._q = q.view(len(q), cache[0].shape[1], -1, q.shape[-1]) if packed and not causal else q
        self._causal = causal

    def run(self, k: torch.Tensor, v: torch.Tensor) -> None:
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            self._q, k, v, None, compute_log_sumexp=True, is_causal=self._causal
        )
        self._results = out, lse

    def results(self) -> tuple[torch.Tensor, torch.Tensor]:
        out, lse = self._results
        return out.reshape(self._shape), lse.reshape(*self._shape[:3], 1)


def _calls_for(problem: Problem, group: Group, packed: bool) -> list[_Call]:
    copies, query_tokens, kv_tokens = group.requests
    q = problem.q[group.rows].unflatten(0, (copies, query_tokens)).transpose(1, 2).contiguous()
    cache = problem.gather(group.pages, kv_tokens)
    earlier = kv_tokens if query_tokens == 1 else kv_tokens - query_tokens
    parts = ((slice(earlier), False), (slice(earlier, None), True))
    return [
        _Call(q, [half[:, :, keys] for half in cache], causal, packed)
        for keys, causal in parts
        if range(kv_tokens)[keys]
    ]


def _merge(calls: Sequence[_Call]) -> torch.Tensor:
    outs, lses = (torch.stack(all_) for all_ in zip(*(c.results() for c in calls), strict=True))
    return (outs * lses.softmax(0)).sum(0).transpose(1, 2).flatten(0, 1)
