"""Times attention from Python on a GPU: the host's share of a run, and a cascade's gain.

python bench/attention_calls.py
"""

import statistics
import time
from collections.abc import Callable

import torch

from octavo.attention import Attention, KvCache
from octavo.compat import flashinfer

HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 16


def make_pool(pages: int) -> torch.Tensor:
    shape = (pages, 2, PAGE_SIZE, KV_HEADS, HEAD_DIM)
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").to(torch.float8_e4m3fn)


def make_queries(tokens: int) -> torch.Tensor:
    return torch.randn(tokens, HEADS, HEAD_DIM, dtype=torch.bfloat16, device="cuda")


def host_microseconds(call: Callable[[], object]) -> float:
    """The median over bursts, each too short to fill the GPU's queue."""
    bursts = []
    for _ in range(50):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call()
        bursts.append((time.perf_counter() - start) / 100 * 1e6)
    return statistics.median(bursts)


def device_microseconds(attention: Attention, q: torch.Tensor, caches: list[KvCache]) -> float:
    """The median of 20 replays of one graph over all the caches, so that none stays in L2."""
    attention.run(q, caches[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for cache in caches:
            attention.run(q, cache)
    replays = []
    for _ in range(20):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        replays.append(start.elapsed_time(end) * 1000 / len(caches))
    return statistics.median(replays)


def measure_host() -> None:
    pool, q = make_pool(1), make_queries(1)
    cache, out = KvCache(*pool.unbind(1)), torch.empty_like(q)
    attention = Attention(cache, num_heads=HEADS)
    attention.plan([0, 1], [1], [0, 1], [0])
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(pool)
    table = (torch.tensor(x) for x in ([0, 1], [0], [1]))
    wrapper.plan(
        *table, HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE, q_data_type=q.dtype, kv_data_type=pool.dtype
    )
    for name, call in {
        "run into out": lambda: attention.run(q, cache, out),
        "run, allocating out": lambda: attention.run(q, cache),
        "octavo.compat.flashinfer's run": lambda: wrapper.run(q, pool),
        "for scale, torch.neg into out": lambda: torch.neg(q, out=out),
    }.items():
        print(f"{name}: {host_microseconds(call):.1f} us on the host")


def measure_cascade(requests: int, shared_keys: int, own_keys: int) -> None:
    shared, own = shared_keys // PAGE_SIZE, own_keys // PAGE_SIZE
    pages = torch.randperm(shared + requests * own)
    table = torch.cat([pages[:shared].expand(requests, -1), pages[shared:].view(requests, -1)], 1)
    steps = torch.arange(requests + 1)
    batch = (steps, [shared_keys + own_keys] * requests, steps * (shared + own), table.flatten())
    caches = [KvCache(*make_pool(len(pages)).unbind(1)) for _ in range(8)]
    q = make_queries(requests)

    plain = Attention(caches[0], num_heads=HEADS)
    plain.plan(*batch)
    cascade = Attention(caches[0], num_heads=HEADS, max_cascade_tokens=requests)
    cascade.plan(*batch, shared_pages=shared)
    chosen = Attention(caches[0], num_heads=HEADS, max_cascade_tokens=requests)
    offsets, lengths, ids, common = (
        torch.as_tensor(each).to("cuda", torch.int32)
        for each in (steps, batch[1], table, [shared] * requests)
    )
    chosen.plan_on_device(offsets, lengths, ids, common_pages=common)
    before, after, best = (
        device_microseconds(each, q, caches) for each in (plain, cascade, chosen)
    )
    expected, actual = (attention.run(q, caches[0]).float() for attention in (plain, cascade))
    print(
        f"{requests} decodes, {shared_keys} shared and {own_keys} own keys: plain {before:.1f} us, "
        f"shared_pages {after:.1f} us, common_pages {best:.1f} us, "
        f"{(actual - expected).norm() / expected.norm():.2%} apart"
    )


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    measure_host()
    measure_cascade(64, 16384, 256)
    measure_cascade(64, 16384, 2048)
    measure_cascade(8, 32768, 256)
    measure_cascade(8, 1024, 256)
