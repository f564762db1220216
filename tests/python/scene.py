"""A batch on a paged cache, and its attention in float32 PyTorch."""

import itertools
import math

import torch

from octavo.attention import Attention, KvCache, append

HEADS, KV_HEADS, HEAD_DIM, PAGES, PAGE_SIZE = 8, 2, 64, 160, 16
MIXED = [(1, 17), (33, 33), (1, 1500), (40, 200), (3, 70)]
FORMATS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float16]


class Scene:
    """Requests of (query, key) lengths, on shuffled pages of a pool that is otherwise NaN."""

    def __init__(self, device, requests=MIXED, dtype=FORMATS[0], layout="NHD", scales=(1.0, 1.0)):
        self.device, self.requests = device, requests
        self.generator = torch.Generator().manual_seed(0)
        self.scales = [torch.as_tensor(scale).reshape(-1, 1) for scale in scales]
        inner = (PAGE_SIZE, KV_HEADS) if layout == "NHD" else (KV_HEADS, PAGE_SIZE)
        pool = torch.full((PAGES, 2, *inner, HEAD_DIM), math.nan).to(dtype).to(device)
        self.pool = pool if layout == "NHD" else pool.transpose(2, 3)
        k_scale, v_scale = (s.to(device) if torch.is_tensor(s) else s for s in scales)
        self.cache = KvCache(*pool.unbind(1), layout=layout, k_scale=k_scale, v_scale=v_scale)

        queries, keys = zip(*requests, strict=True)
        pages = torch.randperm(PAGES, generator=self.generator)
        page_offsets = [0, *itertools.accumulate(-(-n // PAGE_SIZE) for n in keys)]
        self.batch = ([0, *itertools.accumulate(queries)], list(keys), page_offsets, pages.tolist())
        slots = (pages[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()
        self.slots = [slots[p * PAGE_SIZE :][:n] for p, n in zip(page_offsets, keys, strict=False)]
        self.k, self.v = self.normal(2, sum(keys), KV_HEADS, HEAD_DIM)
        append(self.cache, self.k, self.v, torch.cat(self.slots).to(device))
        self.q = self.normal(sum(queries), HEADS + 2 * KV_HEADS, HEAD_DIM)[:, :HEADS]

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).bfloat16().to(self.device)

    def planned(self, **options):
        attention = Attention(self.cache, num_heads=HEADS, **options)
        attention.plan(*self.batch)
        return attention

    def stored(self):
        """K and V as [slots, kv_heads, head_dim] in float32, before their scales."""
        return self.pool.cpu().float().transpose(0, 1).flatten(1, 2)

    def oracle(self, causal=True, window=0, softmax_scale=HEAD_DIM**-0.5):
        k, v = (
            (stored * scale).repeat_interleave(HEADS // KV_HEADS, dim=1)
            for stored, scale in zip(self.stored(), self.scales, strict=True)
        )
        outs, lses = [], []
        queries = self.q.cpu().float().split([rows for rows, _ in self.requests])
        for q, slots in zip(queries, self.slots, strict=True):
            keys = torch.arange(len(slots))
            age = keys[-len(q) :, None] - keys
            hidden = ((age < 0) & causal) | ((age >= window) & (window > 0))
            scores = torch.einsum("qhd,khd->qhk", q, k[slots]) * softmax_scale
            scores = scores.masked_fill(hidden[:, None], -math.inf)
            outs.append(torch.einsum("qhk,khd->qhd", scores.softmax(-1), v[slots]))
            lses.append(scores.logsumexp(-1))
        return torch.cat(outs), torch.cat(lses)
