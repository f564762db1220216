"""`octavo.attention` against float32 attention in PyTorch. The kernels' edge cases are in C++."""

import itertools
import math
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import Requests, assert_near
from scene import FORMATS, HEAD_DIM, HEADS, KV_HEADS, Scene

from octavo.attention import Attention, CacheSpec, KvCache, append, merge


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


def test_plan_on_device_reads_seats_in_place_and_reports_faults(device):
    scene = Requests(device, [(1, 100), (20, 70), (3, 3)])
    cache = KvCache(scene.k_pages, scene.v_pages)
    attention = Attention(cache, num_heads=6, window=20)
    seats = scene.table.flip(0).to(device)
    seats[2, :5] = -1  # given back, behind the first request's window
    batch = scene.offsets(scene.queries), scene.ints(scene.keys)
    attention.plan_on_device(*batch, seats.clone(), table_rows=scene.ints([2, 1, 0]))
    torch.full_like(seats, -1)  # would take the table's memory, if the plan had let go of it
    assert_near(attention.run(scene.q, cache), scene.expected(window=20)[0])
    attention.check()

    seats[2, 5] = 21
    attention.plan_on_device(*batch, seats, table_rows=scene.ints([2, 1, 0]))
    assert not attention.run(scene.q, cache, torch.zeros_like(scene.q)).any()
    with pytest.raises(ValueError, match="request 0 names page 21, but the cache has 21 pages"):
        attention.check()
    with pytest.raises(ValueError, match="kv_lengths must be int32"):
        attention.plan_on_device(batch[0], batch[1].long(), seats)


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
