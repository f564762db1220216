"""A prompt chunk and a decode in one call, over a paged FP8 cache, with NumPy alone."""

import numpy as np

from octavo.attention import Attention, KvCache, append

pages, page_size, heads, kv_heads, head_dim = 4, 2, 2, 1, 64
k, v = np.zeros((2, pages, page_size, kv_heads, head_dim), np.uint8)  # NumPy has no FP8
cache = KvCache(k, v, dtype="fp8_e4m3")

# Request 0 has the values 1, 2, 3 on pages 3 and 0. Request 1 has 9 and 10 on page 2.
rows = np.float32([1, 2, 3, 9, 10]).repeat(head_dim).reshape(5, kv_heads, head_dim)
append(cache, rows, rows, np.int64([6, 7, 0, 4, 5]))

# Request 0 is a chunk of three tokens, and request 1 decodes its second.
attention = Attention(cache, num_heads=heads)
print(attention.plan([0, 3, 4], kv_lengths=[3, 2], page_offsets=[0, 2, 3], page_ids=[3, 0, 2]))

# With queries of zero, each token gets the mean of the values that it may see.
out = attention.run(np.zeros((4, heads, head_dim), np.float32), cache)
for token, mean in enumerate(out[:, 0, 0]):
    print(f"token {token} averages to {mean:g}")
