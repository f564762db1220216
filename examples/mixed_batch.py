"""A prompt chunk and a decode in one call, over a paged FP8 cache, on a GPU if there is one."""

import sys

import torch

from octavo.attention import Attention, KvCache, append

device = sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "cpu"
pages, page_size, heads, kv_heads, head_dim = 8, 16, 32, 8, 128


def normal(tokens: int, heads: int) -> torch.Tensor:
    return torch.randn(tokens, heads, head_dim, dtype=torch.bfloat16, device=device)


k, v = torch.empty(
    2, pages, page_size, kv_heads, head_dim, dtype=torch.float8_e4m3fn, device=device
)
cache = KvCache(k, v, k_scale=0.05, v_scale=0.05)

# Request 0 has 40 tokens on pages 5, 1 and 6. Request 1 has 20 on pages 0 and 3.
for length, own_pages in (40, [5, 1, 6]), (20, [0, 3]):
    slots = [own_pages[i // page_size] * page_size + i % page_size for i in range(length)]
    keys, values = normal(length, kv_heads), normal(length, kv_heads)
    append(cache, keys, values, torch.tensor(slots, device=device))

# The last 24 tokens of request 0 are a chunk, and request 1 decodes.
attention = Attention(cache, num_heads=heads)
plan = attention.plan(
    query_offsets=[0, 24, 25], kv_lengths=[40, 20], page_offsets=[0, 3, 5], page_ids=[5, 1, 6, 0, 3]
)
out = attention.run(normal(25, heads), cache)

print(plan)
print(f"output: {tuple(out.shape)}, finite: {bool(out.isfinite().all())}")
