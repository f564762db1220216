"""Random requests as FlashInfer's wrappers take them."""

import math

import torch
from oracle import Requests, assert_lse_near, assert_near

from octavo.compat import flashinfer

MIXED = [(1, 17), (33, 33), (1, 700), (20, 96), (3, 70)]
DECODES = [(1, keys) for _, keys in MIXED]
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SLOPES = [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]  # ALiBi's, for six heads


class Scene(Requests):
    def __init__(self, device, lengths=MIXED, dtype=E4M3, page_size=16, head_dim=64):
        super().__init__(device, lengths, dtype, page_size, head_dim=head_dim)
        counts = [-(-keys // page_size) for keys in self.keys]
        indices = torch.cat([row[:count] for row, count in zip(self.table, counts, strict=True)])
        last = self.ints([(keys - 1) % page_size + 1 for keys in self.keys])
        self.pages = (self.offsets(counts), indices.to(device), last)
        self.shape = (6, 2, head_dim, page_size)
        self.types = {"q_data_type": "bfloat16", "kv_data_type": dtype}
        self.cache = (self.k_pages, self.v_pages)
        self.workspace = torch.empty(1, device=device)

    def prefill(self, layout="NHD", **options):
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(self.workspace, layout)
        wrapper.plan(self.offsets(self.queries), *self.pages, *self.shape, **self.types | options)
        return wrapper

    def check(self, results, **options):
        out, lse = self.expected(**options)
        assert_near(results[0], out)
        assert_lse_near(results[1], lse / math.log(2))


def replayable(device, call):
    """Returns a function that gives `call`'s result anew: on a GPU, by replaying a graph."""
    if device == "cpu":
        return call
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()

    def replay():
        graph.replay()
        return result

    return replay
