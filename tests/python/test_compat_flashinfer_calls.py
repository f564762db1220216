"""FlashInfer's functions for one request, its other ways to plan decodes, and its cascade."""

import functools
import math

import numpy as np
import pytest
import torch
from flashinfer_scene import DECODES, E4M3, SLOPES, Scene, replayable
from oracle import assert_lse_near, assert_near, attend

from octavo.compat import flashinfer


def keys_and_values(scene, layout):
    return [half if layout == "NHD" else half.transpose(0, 1) for half in (scene.k, scene.v)]


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_single_prefill(device, layout):
    scene = Scene(device, [(33, 150)])
    qkv = (scene.q, *keys_and_values(scene, layout))
    out = flashinfer.prefill.single_prefill_with_kv_cache(*qkv, kv_layout=layout)
    assert_near(out, scene.expected(causal=False)[0])
    options = {"causal": True, "window_left": 30, "logits_soft_cap": 5.0, "sm_scale": 0.2}
    results = flashinfer.single_prefill_with_kv_cache_return_lse(
        *qkv, kv_layout=layout, k_scale=0.5, v_scale=3.0, **options
    )
    scene.check(results, window=31, cap=5.0, scale=0.2, k_scale=0.5, v_scale=3.0)


def test_single_prefill_with_a_mask(device):
    scene = Scene(device, [(33, 150)], torch.bfloat16)
    mask = torch.rand(33, 150) < 0.5
    packed = torch.from_numpy(np.packbits(mask.numpy(), bitorder="little"))
    for name, given in (("custom_mask", mask), ("packed_custom_mask", packed)):
        results = flashinfer.single_prefill_with_kv_cache(
            scene.q, scene.k, scene.v, causal=True, return_lse=True, **{name: given.to(device)}
        )
        scene.check(results, causal=False, masks=[mask])


def test_single_prefill_in_fp8_with_scales_for_each_head(device):
    scene = Scene(device, [(33, 150)])
    q, scale_q = scene.q.to(E4M3), torch.linspace(0.3, 1.3, 6, device=device)
    scale_k, scale_v = torch.tensor([[0.5, 1.5], [2.0, 3.0]], device=device)
    results = flashinfer.single_prefill_with_kv_cache_return_lse(
        q, scene.k, scene.v, scale_q, scale_k, scale_v, torch.float16, causal=True, v_scale=2.0
    )
    assert results[0].dtype == torch.float16
    scene.q = q.float() * scale_q[:, None]
    scene.check(results, k_scale=scale_k, v_scale=2 * scale_v)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_single_decode(device, layout):
    scene = Scene(device, [(1, 700)])
    qkv = (scene.q[0], *keys_and_values(scene, layout))
    out, lse = flashinfer.decode.single_decode_with_kv_cache(
        *qkv, layout, q_scale=2.0, k_scale=0.5, v_scale=3.0, window_left=99, return_lse=True
    )
    assert (out.shape, lse.shape) == ((6, 64), (6,))
    scene.check((out[None], lse[None]), scale=1 / 4, k_scale=0.5, v_scale=3.0, window=100)
    out = flashinfer.single_decode_with_kv_cache(*qkv, layout, "ALIBI")
    assert_near(out, scene.expected(slopes=SLOPES)[0][0])


def test_single_calls_name_what_is_wrong():
    scene = Scene("cpu", [(3, 9)])
    qkv = (scene.q, scene.k, scene.v)
    with pytest.raises(ValueError, match="q must have 2 axes"):
        flashinfer.single_decode_with_kv_cache(*qkv)
    with pytest.raises(ValueError, match="2 scale_q for 6 heads"):
        flashinfer.single_prefill_with_kv_cache(*qkv, torch.ones(2))
    with pytest.raises(NotImplementedError, match="kv_cache_sf"):
        flashinfer.single_prefill_with_kv_cache(*qkv, kv_cache_sf=qkv[1:])
    with pytest.raises(NotImplementedError, match="head_dim_vo"):
        flashinfer.single_prefill_with_kv_cache(scene.q, scene.k, scene.v[..., :32])


def test_a_decode_graph_follows_a_fast_plan(device):
    scene = Scene(device, DECODES)
    indptr, indices, last = scene.pages
    buffers = map(torch.empty_like, scene.pages)
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(scene.workspace, *buffers)
    assert wrapper.is_cuda_graph_enabled
    one_page_each = scene.offsets([1] * 5)
    with pytest.raises(RuntimeError, match="call the wrapper's plan first"):
        flashinfer.fast_decode_plan(wrapper, *scene.pages, *scene.shape)
    wrapper.plan(one_page_each, indices, last, *scene.shape, **scene.types)
    replay = replayable(device, lambda: wrapper.run_return_lse(scene.q, scene.cache))

    wrapper.plan = functools.partial(flashinfer.fast_decode_plan, wrapper)
    longer = torch.cat([indptr, indptr]).cpu()
    wrapper.plan(one_page_each, indices, last, *scene.shape, global_override_indptr_cpu=longer)
    scene.check(replay())


@pytest.mark.parametrize("graph", [False, True])
def test_three_levels_of_shared_prefixes(device, graph):
    """All three requests share the first 40 keys, and the last two share 21 more."""
    queries = [1, 5, 17]
    scene = Scene(device, [(0, 40), (0, 0), (0, 21), *zip(queries, (9, 70, 17), strict=True)])
    indptr, indices, last = scene.pages
    groups = [[23], [1, 22], queries]
    levels = [slice(0, 1), slice(1, 3), slice(3, 6)]
    batch = (
        [scene.offsets(tokens) for tokens in groups],
        [indptr[level.start : level.stop + 1] for level in levels],
        [indices] * 3,
        [last[level] for level in levels],
    )
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(3, scene.workspace, "NHD", graph, *batch)
    wrapper.plan(*batch, *scene.shape, causal=True, logits_soft_cap=4.0, **scene.types)
    run = functools.partial(wrapper.run, scene.q, scene.cache)
    out = replayable(device, run)() if graph else run()

    halves = [half.float().split(scene.keys) for half in (scene.k, scene.v)]
    expected = [
        attend(q, *(torch.cat([half[node] for node in path]) for half in halves), cap=4.0)[0]
        for q, path in zip(scene.q.split(queries), ((0, 3), (0, 2, 4), (0, 2, 5)), strict=True)
    ]
    assert_near(out, torch.cat(expected))
    with pytest.raises(NotImplementedError, match="window_left"):
        wrapper.plan(*batch, *scene.shape, window_left=8)
    with pytest.raises(ValueError, match="qo_indptr_arr has 2 tensors, but there are 3 levels"):
        wrapper.plan(batch[0][:2], *batch[1:], *scene.shape)


@pytest.mark.parametrize("merged", [None, [True, False, True]])
def test_merge_in_place(device, merged):
    scene = Scene(device, [(3, 50)])
    first, second = (
        attend(scene.q, scene.k[keys], scene.v[keys], causal=False)
        for keys in (slice(20), slice(20, 50))
    )
    v, s, *other = (
        tensor.to(device)
        for out, lse in (first, second)
        for tensor in (out.half(), lse / math.log(2))
    )
    before = v.clone(), s.clone()
    mask = torch.tensor(merged or [True] * 3)
    flashinfer.merge_state_in_place(v, s, *other, mask=merged and mask.to(device))
    out, lse = scene.expected(causal=False)
    assert_near(v[mask], out[mask])
    assert_lse_near(s[mask], lse[mask] / math.log(2))
    assert torch.equal(v[~mask], before[0][~mask]) and torch.equal(s[~mask], before[1][~mask])
