"""Attention in plain float32 PyTorch, for the tests of `octavo.compat`."""

import itertools
import math

import torch


def attend(
    q, k, v, *, causal=True, window=0, scale=None, cap=0, slopes=None, sinks=None, mask=None
):
    """The output and natural LSE of one request, from [tokens, heads, head_dim] tensors."""
    q, k, v = (x.cpu().float() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->qhk", q, k) * (scale or q.shape[2] ** -0.5)
    if cap:
        scores = cap * torch.tanh(scores / cap)
    age = torch.arange(len(k) - len(q), len(k))[:, None, None] - torch.arange(len(k))
    if slopes is not None:
        scores = scores - torch.as_tensor(slopes).cpu()[:, None] * age.abs()
    hidden = ((age < 0) & causal) | ((age >= window) & (window > 0))
    if mask is not None:
        hidden = hidden | ~mask.cpu()[:, None]
    scores = scores.masked_fill(hidden, -math.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = lse.logaddexp(sinks.cpu().float())
    weights = (scores - lse[..., None]).exp().nan_to_num()
    return torch.einsum("qhk,khd->qhd", weights, v), lse


class Requests:
    """Random Q, K and V for (query, key) lengths, also on shuffled pages among NaN."""

    def __init__(
        self, device, lengths, dtype=torch.bfloat16, page_size=16, heads=6, kv_heads=2, head_dim=64
    ):
        torch.manual_seed(0)
        self.device = device
        self.queries, self.keys = (list(column) for column in zip(*lengths, strict=True))
        self.q = torch.randn(sum(self.queries), heads, head_dim).bfloat16().to(device)
        self.k, self.v = torch.randn(2, sum(self.keys), kv_heads, head_dim).to(dtype).to(device)

        width = -(-max(self.keys) // page_size)
        self.table = torch.randperm(len(lengths) * width).view(-1, width).int()
        places = (self.table[..., None] * page_size + torch.arange(page_size)).flatten(1)
        self.slots = [row[:keys] for row, keys in zip(places, self.keys, strict=True)]
        pool = torch.full((2, places.numel(), kv_heads, head_dim), math.nan)
        pool[:, torch.cat(self.slots)] = torch.stack([self.k.cpu().float(), self.v.cpu().float()])
        self.k_pages, self.v_pages = pool.unflatten(1, (-1, page_size)).to(dtype).to(device)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, lengths):
        return self.ints([0, *itertools.accumulate(lengths)])

    def expected(self, k_scale=1.0, v_scale=1.0, masks=None, **options):
        k, v = (
            (stored.cpu().float() * torch.as_tensor(scale).cpu().reshape(-1, 1)).split(self.keys)
            for stored, scale in ((self.k, k_scale), (self.v, v_scale))
        )
        requests = zip(self.q.split(self.queries), k, v, masks or [None] * len(k), strict=True)
        results = [attend(*qkv, mask=mask, **options) for *qkv, mask in requests]
        return [torch.cat(part) for part in zip(*results, strict=True)]


def assert_near(actual, expected):
    """Within 0.4% over the batch and 1% over each row."""
    difference = torch.as_tensor(actual).cpu().float() - expected
    assert difference.norm() <= 0.004 * expected.norm()
    assert (difference.norm(dim=-1) <= 0.01 * expected.norm(dim=-1)).all()


def assert_lse_near(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, atol=0.01, rtol=0)
