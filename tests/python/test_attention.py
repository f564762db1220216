"""`octavo.attention` against float32 attention in PyTorch. The kernels' edge cases are in C++."""

import gc
import itertools
import math
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import assert_near
from running import run_python

from octavo.attention import Attention, CacheSpec, KvCache, append, merge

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


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_mixed_batch(device, dtype, layout):
    scene = Scene(device, dtype=dtype, layout=layout)
    lse = torch.empty(len(scene.q), HEADS, device=device)
    out = scene.planned().run(scene.q, scene.cache, lse=lse)
    expected, expected_lse = scene.oracle()
    assert (out.dtype, out.device, out.shape) == (scene.q.dtype, scene.q.device, scene.q.shape)
    assert_near(out, expected)
    torch.testing.assert_close(lse.cpu(), expected_lse, atol=0.01, rtol=0)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_append_rounds_as_torch_does(device, dtype):
    scene = Scene(device, dtype=dtype, scales=(0.25, torch.tensor([0.5, 0.125])))
    for stored, given, scale in zip(scene.stored(), (scene.k, scene.v), scene.scales, strict=True):
        expected = torch.full_like(stored, math.nan)
        expected[torch.cat(scene.slots)] = (given.cpu().float() / scale).to(dtype).float()
        torch.testing.assert_close(stored, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    "scales",
    [
        (0.25, np.float32(0.5)),
        (2, torch.tensor(0.3)),
        (torch.tensor([0.3, 0.05]), torch.tensor([0.7])),
    ],
    ids=["numbers", "scalar-tensor", "per-head"],
)
def test_scales(device, scales):
    scene = Scene(device, scales=scales)
    assert_near(scene.planned().run(scene.q, scene.cache), scene.oracle()[0])


@pytest.mark.parametrize("mask", [{"causal": False}, {"window": 20}], ids=str)
def test_options_reach_the_kernels(device, mask):
    scene = Scene(device)
    scene.q = scene.q.half()
    attention = Attention(scene.cache, num_heads=HEADS, allow_splits=False, **mask)
    assert attention.plan(*scene.batch).splits == 0
    out = torch.empty_like(scene.q)
    assert attention.run(scene.q, scene.cache, out, softmax_scale=0.2) is out
    assert_near(out, scene.oracle(softmax_scale=0.2, **mask)[0])


def test_fp8_queries_give_a_bfloat16_output(device):
    scene = Scene(device)
    scene.q = scene.q.to(torch.float8_e4m3fn)
    out = scene.planned().run(scene.q, scene.cache)
    assert out.dtype == torch.bfloat16
    assert_near(out, scene.oracle()[0])


def test_fast_math_is_named_where_it_changes_the_answer(device):
    scene = Scene(device)
    fast = scene.planned(math="fast")
    out, expected = fast.run(scene.q, scene.cache), scene.oracle()[0]
    assert (out.cpu().float() - expected).norm() <= 0.04 * expected.norm()
    assert torch.equal(out, scene.planned().run(scene.q, scene.cache)) or "fast" in fast.kernels


def test_score_options_reach_the_kernels(device):
    scene = Scene(device, [(9, 50)])
    slopes, sinks = torch.linspace(0, 0.2, HEADS), torch.linspace(-1, 4, HEADS)
    tree = torch.rand(9, 9, generator=scene.generator) < 0.5
    k, v = (half[scene.slots[0]].repeat_interleave(4, dim=1) for half in scene.stored())
    scores = 2 * torch.tanh(torch.einsum("qhd,khd->hqk", scene.q.cpu().float(), k) / 8 / 2)
    scores -= slopes[:, None, None] * (torch.arange(41, 50)[:, None] - torch.arange(50)).abs()
    scores[:, :, 41:].masked_fill_(~tree, -math.inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(-1, 9, 1)], -1).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights[..., :-1], v)

    full = torch.cat([torch.ones(9, 41, dtype=torch.bool), tree], 1)
    for kind, mask in ("tree", tree), ("full", full):
        attention = scene.planned(causal=False, soft_cap=2, alibi_slopes=slopes, custom_mask=kind)
        extras = {"sinks": sinks.to(device), "mask": mask.to(device)}
        assert_near(attention.run(scene.q, scene.cache, **extras), expected)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_ragged_keys_and_values_under_a_spec(device, layout):
    scene = Scene(device, dtype=torch.bfloat16)
    shape = {"page_size": 0, "num_kv_heads": KV_HEADS, "head_dim": HEAD_DIM}
    attention = Attention(
        CacheSpec(device=scene.q.device, dtype="bfloat16", **shape), num_heads=HEADS
    )
    attention.plan_ragged(scene.batch[0], [0, *itertools.accumulate(scene.batch[1])])
    halves = [x if layout == "NHD" else x.transpose(0, 1).contiguous() for x in (scene.k, scene.v)]
    assert_near(attention.run(scene.q, KvCache(*halves, layout=layout)), scene.oracle()[0])


def test_append_quantises_ragged_rows(device):
    k = torch.randn(5, 2, 64, device=device)
    stored = torch.zeros(2, 5, 2, 64, device=device).to(torch.float8_e5m2)
    append(KvCache(*stored), k, -k, torch.arange(5, device=device).flip(0))
    assert torch.equal(stored.float(), torch.stack([k, -k]).flip(1).to(stored.dtype).float())


def test_merge_joins_two_shares_of_the_keys(device):
    scene = Scene(device, [(5, 100)])
    attention = Attention(scene.cache, num_heads=HEADS, causal=False)
    states = []
    for keys, pages in (48, [0, 3]), (52, [3, 7]):
        attention.plan([0, 5], [keys], pages, scene.batch[3])
        lse = torch.empty(5, HEADS, device=device)
        states.append((attention.run(scene.q, scene.cache, lse=lse), lse))
    expected, expected_lse = scene.oracle(causal=False)
    assert_near(merge(states, lse=lse), expected)
    torch.testing.assert_close(lse.cpu(), expected_lse, atol=0.01, rtol=0)


def test_cascade(device):
    scene = Scene(device, [(1, 70), (3, 100)])
    pages = scene.batch[3]
    pages[5:9], scene.slots[1][:64] = pages[:4], scene.slots[0][:64]
    attention = Attention(scene.cache, num_heads=HEADS, max_cascade_tokens=4)
    attention.plan(*scene.batch, shared_pages=4)
    assert_near(attention.run(scene.q, scene.cache), scene.oracle()[0])
    with pytest.raises(ValueError, match="max_cascade_tokens is 0"):
        scene.planned().plan(*scene.batch, shared_pages=4)


@pytest.mark.parametrize("cache_is_made_inside", [False, True])
def test_torch_compile_keeps_one_graph_in_order(device, cache_is_made_inside):
    scene = Scene(device, scales=(torch.tensor([0.3, 0.05]), 0.5))
    attention = scene.planned()
    slots, k_scale = torch.cat(scene.slots).to(device), scene.scales[0][:, 0].to(device)

    @torch.compile(fullgraph=True)
    def layer(q, k, v):
        cache = scene.cache
        if cache_is_made_inside:
            cache = KvCache(scene.pool[:, 0], scene.pool[:, 1], k_scale=k_scale, v_scale=0.5)
        append(cache, k, v, slots)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        state = (attention.run(q, cache, lse=lse), lse)
        return merge([state, state])

    expected = scene.oracle()[0]
    for sign in -1, 1, -1:
        assert_near(layer(scene.q, scene.k, sign * scene.v), sign * expected)
    assert_near(scene.oracle()[0], -expected)


def test_reference_kernels():
    scene = Scene("cpu")
    attention = scene.planned(kernels="reference")
    assert (attention.kernels, attention.workspace_bytes) == ("reference", 0)
    torch.testing.assert_close(attention.run(scene.q.float(), scene.cache), scene.oracle()[0])


@pytest.mark.parametrize(
    "convert",
    [tuple, torch.tensor, np.int32, lambda x: np.repeat(x, 2)[::2], lambda x: list(np.array(x))],
    ids=["tuple", "torch", "numpy", "strided", "numpy-ints"],
)
def test_plan_takes_any_integers(device, convert):
    scene = Scene(device)
    attention = Attention(scene.cache, num_heads=HEADS)
    plan = attention.plan(*map(convert, scene.batch))
    assert (plan.requests, plan.query_tokens, plan.kernels) == (5, 78, attention.kernels)
    assert "5 requests, 78 query tokens" in str(plan)
    assert_near(attention.run(scene.q, scene.cache), scene.oracle()[0])


def test_empty_batch(device):
    scene = Scene(device)
    attention = Attention(scene.cache, num_heads=HEADS)
    attention.plan([0], [], [0], [])
    assert attention.run(scene.q[:0], scene.cache).shape == (0, HEADS, HEAD_DIM)


@pytest.mark.parametrize(
    ("dtype", "bits", "name"),
    [(torch.float8_e4m3fn, torch.uint8, "fp8_e4m3"), (torch.bfloat16, torch.uint16, "bfloat16")],
)
def test_numpy_arrays_hold_raw_bits(dtype, bits, name):
    scene = Scene("cpu", dtype=dtype)
    pool = np.zeros_like(scene.pool.view(bits).numpy())
    cache = KvCache(pool[:, 0], pool[:, 1], dtype=name)
    assert repr(cache) == f"KvCache({name}[160, 16, 2, 64] on cpu)"
    append(cache, scene.k.float().numpy(), scene.v.float().numpy(), torch.cat(scene.slots).numpy())
    q = scene.q.half().numpy()
    q.flags.writeable = False
    out = scene.planned().run(q, cache)
    assert isinstance(out, np.ndarray)
    assert_near(out, scene.oracle()[0])


def test_cache_keeps_its_tensors_alive(device):
    scene = Scene(device, scales=(torch.tensor([0.3, 0.05]), 1.0))
    expected = scene.oracle()[0]
    shape, dtype = scene.pool.shape, scene.pool.dtype
    del scene.pool
    gc.collect()
    _takes_freed_memory = torch.zeros(shape, dtype=dtype, device=device)
    assert_near(scene.planned().run(scene.q, scene.cache), expected)


def test_threads_may_share_an_instance():
    scene = Scene("cpu")
    attention = scene.planned()
    outs = []

    def work():
        for _ in range(10):
            attention.plan(*scene.batch)
            outs.append(attention.run(scene.q, scene.cache))

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(outs) == 20
    assert all(torch.equal(out, outs[0]) for out in outs)


@pytest.mark.gpu
@pytest.mark.parametrize("explicit", [False, True], ids=["current", "argument"])
def test_calls_are_ordered_on_the_stream(explicit):
    scene = Scene("cuda")
    attention = scene.planned()
    attention.run(scene.q, scene.cache)  # loading a kernel waits for the device
    q, out = torch.zeros_like(scene.q), torch.empty_like(scene.q)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # on any other stream, the run would see zeros
        q.copy_(scene.q)
        if not explicit:
            attention.run(q, scene.cache, out)
    if explicit:
        attention.run(q, scene.cache, out, stream=stream)
    torch.cuda.synchronize()
    assert_near(out, scene.oracle()[0])


@pytest.mark.gpu
def test_torch_graph_follows_a_new_plan():
    scene = Scene("cuda")
    attention = Attention(scene.cache, num_heads=HEADS)
    attention.plan([0, 1], [1], [0, 1], scene.batch[3])
    slots = torch.cat(scene.slots).cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        append(scene.cache, scene.k, scene.v, slots)
        out = attention.run(scene.q, scene.cache, allow_padding=True)
    scene.v.neg_()
    expected = -scene.oracle()[0]
    attention.plan(*scene.batch)
    graph.replay()
    assert_near(out, expected)


def read_only(array):
    array.flags.writeable = False
    return array


BYTES = np.zeros((4, 16, 2, 64), np.uint8)
HALVES = np.zeros((4, 16, 2, 64), np.float16)


@pytest.mark.parametrize(
    ("pool", "options", "error", "message"),
    [
        (BYTES, {}, ValueError, "k is uint8; .* dtype"),
        (BYTES, {"dtype": "bfloat16"}, ValueError, "dtype of that size"),
        (BYTES, {"dtype": "fp4"}, ValueError, "'fp4' is none of"),
        (BYTES, {"dtype": torch.float8_e5m2}, TypeError, "dtype must be a name"),
        (HALVES, {"dtype": "bfloat16"}, ValueError, "k is float16, but dtype says bfloat16"),
        (HALVES.astype(float), {}, ValueError, "k has 64-bit elements"),
        (HALVES, {"layout": "nhd"}, ValueError, "'NHD' or 'HND'"),
        (HALVES[0, 0], {"layout": "HND"}, ValueError, "HND means"),
        (HALVES[None, None], {}, ValueError, "k has 6 axes"),
        (HALVES, {"k_scale": 0}, ValueError, "k_scale is 0"),
        (HALVES, {"v_scale": torch.ones(3)}, ValueError, r"v_scale must be float32\[2\]"),
        (HALVES, {"v_scale": [1.0, 2.0]}, TypeError, "v_scale must be an array"),
        (read_only(HALVES.copy()), {}, ValueError, "k is read-only"),
        (None, {}, TypeError, "k must be an array"),
    ],
)
def test_bad_cache(pool, options, error, message):
    with pytest.raises(error, match=message):
        KvCache(pool, pool, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s, a: Attention(s.pool, num_heads=8), TypeError, "wrap it as KvCache"),
        (lambda s, a: s.planned(kernels="fast"), ValueError, "kernels is 'fast'"),
        (lambda s, a: s.planned(math="fp8"), ValueError, "math is 'fp8'"),
        (lambda s, a: s.planned(custom_mask=True), ValueError, "custom_mask is True"),
        (lambda s, a: s.planned(soft_cap=None), TypeError, "soft_cap must be a number"),
        (lambda s, a: a.plan_ragged([0, 1], [0, 1]), ValueError, "the cache is paged"),
        (lambda s, a: merge([]), ValueError, "there are no states"),
        (lambda s, a: s.planned(window=None), TypeError, "window must be an int"),
        (lambda s, a: s.planned(window=2**40), ValueError, "window is .* past int32"),
        (lambda s, a: s.planned(max_requests=1), ValueError, "max_requests is 1"),
        (lambda s, a: s.planned(max_query_tokens=2), ValueError, "max_query_tokens is 2"),
        (lambda s, a: s.planned(max_page_ids=3), ValueError, "max_page_ids is 3"),
        (lambda s, a: a.plan([0, 1], [1], [0, 1], [160]), ValueError, "names page 160"),
        (lambda s, a: a.plan([0, 1], [1], [0, 1], [2**32]), ValueError, "page_ids holds 4294"),
        (lambda s, a: a.plan([0, 1], [1.5], [0, 1], [0]), TypeError, "kv_lengths must be a list"),
        (lambda s, a: a.plan([0, 1], torch.ones(1), [0, 1], [0]), ValueError, "must be int32"),
        (lambda s, a: a.run(s.q[:3], s.cache), ValueError, "q has 3 tokens"),
        (lambda s, a: a.run([1.0], s.cache), TypeError, "pass out"),
        (lambda s, a: a.run(s.q, s.cache, lse=torch.tensor(0.0)), ValueError, "lse must be"),
        (lambda s, a: a.run(s.q, s.cache, stream=0), ValueError, "the cache is on the CPU"),
        (lambda s, a: append(s.cache, s.k, s.v, s.slots[0]), ValueError, "slots must be int64"),
    ],
)
def test_bad_call(call, error, message):
    scene = Scene("cpu", [(1, 17), (3, 33)])
    with pytest.raises(error, match=message):
        call(scene, scene.planned())


def test_example(device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["mixed_batch.py", device])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "mixed_batch.py"))
    assert "(25, 32, 128), finite: True" in capsys.readouterr().out


def test_import_needs_neither_torch_nor_numpy():
    check = (
        f"import sys; sys.path = {sys.path!r}; import octavo.attention; "
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_a_result_may_not_share_memory_with_itself_or_an_input(device):
    scene = Scene(device, dtype=torch.bfloat16)
    attention, q = scene.planned(), scene.q.contiguous()
    rows, lse = len(q), torch.zeros(len(q), HEADS, device=device)
    shifted = torch.zeros(rows + 1, *q.shape[1:], dtype=q.dtype, device=device)
    in_cache = scene.pool.flatten()[: q.numel()].view_as(q)
    k, slots = scene.pool[:, 0], torch.arange(len(scene.k), device=device)
    for words, call in [
        ("expand", lambda: attention.run(q, scene.cache, q[:1].clone().expand_as(q))),
        ("expand", lambda: attention.run(q, scene.cache, lse=lse[:1].expand_as(lse))),
        ("out overlaps q", lambda: attention.run(shifted[1:], scene.cache, shifted[:-1])),
        ("out overlaps k", lambda: attention.run(q, scene.cache, in_cache)),
        ("expand", lambda: merge([(q, lse)], q[:1].clone().expand_as(q))),
        ("overlaps a state's", lambda: merge([(shifted[1:], lse)], shifted[:-1])),
        ("overlaps its v", lambda: append(KvCache(k, k), scene.k, scene.v, slots)),
        ("lazy", lambda: attention.run(q._neg_view(), scene.cache)),
        ("lazy", lambda: KvCache(k._neg_view(), scene.pool[:, 1])),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


@pytest.mark.parametrize("shared_pages", [0, 1])
def test_out_may_be_q_itself(device, shared_pages):
    scene = Scene(device, [(3, 70)])
    attention = Attention(scene.cache, num_heads=HEADS, max_cascade_tokens=3 * shared_pages)
    attention.plan(*scene.batch, shared_pages=shared_pages)
    expected = attention.run(scene.q, scene.cache)
    assert torch.equal(attention.run(scene.q, scene.cache, scene.q), expected)


def test_a_cache_follows_tensors_that_move():
    k, v, scale = torch.zeros(4, 16, 1, 64).half(), torch.zeros(4, 16, 1, 64).half(), torch.ones(1)
    cache = KvCache(k, v, v_scale=scale)
    attention = Attention(cache, num_heads=1)
    attention.plan([0, 1], [1], [0, 1], [0])
    for tensor in (k, v, scale):
        tensor.share_memory_()
    v += 3
    scale += 1
    q = torch.ones(1, 1, 64).half()
    assert torch.equal(attention.run(q, cache), 6 * q)
    k.set_(torch.zeros(8, 16, 1, 64).half())
    with pytest.raises(ValueError, match="kv_cache: k is"):
        attention.run(q, cache)


@pytest.mark.parametrize("call", ["attention.run(q, cache, out)", "merge([(q, lse)], out)"])
def test_exit_while_a_daemon_thread_is_in_a_call(call):
    script = f"""
import threading, time
import numpy as np
from octavo.attention import Attention, KvCache, merge

cache = KvCache(*np.zeros((2, 4, 16, 1, 64), np.float16))
q, out = np.zeros((2, 64, 1, 64), np.float16)
lse = np.zeros((64, 1), np.float32)
attention = Attention(cache, num_heads=1)
attention.plan([0, 64], [64], [0, 4], [0, 1, 2, 3])

def work():
    while True:
        {call}

class SlowToGo:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)

threading.Thread(target=work, daemon=True).start()
time.sleep(0.05)
time.slow_to_go = SlowToGo()
"""
    assert run_python("-c", script) == (0, "", "")


@pytest.mark.gpu
def test_attention_on_another_gpu_leaves_gpu_0_alone():
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs 2 GPUs")
    script = """
import ctypes
from octavo.attention import Attention, CacheSpec

spec = CacheSpec(device="cuda:1", dtype="float16", page_size=16, num_kv_heads=1, head_dim=64)
Attention(spec, num_heads=1).plan([0, 1], [1], [0, 1], [0])
for device in (0, 1):
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    state = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState
    print(state(device, ctypes.byref(flags), ctypes.byref(is_active)), is_active.value)
"""
    assert run_python("-c", script) == (0, "0 0\n0 1\n", "")
