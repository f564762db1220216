"""`octavo.compat.flashinfer` against plain PyTorch. examples/flashinfer_batches.py compares it with
FlashInfer itself."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from flashinfer_scene import DECODES, E4M3, E5M2, MIXED, SLOPES, Scene, replayable
from oracle import assert_lse_near, assert_near

from octavo.compat import flashinfer


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.bfloat16], ids=str)
def test_prefill(device, dtype, layout):
    scene = Scene(device, dtype=dtype)
    cache = torch.stack(scene.cache, dim=1)
    cache = cache if layout == "NHD" else cache.transpose(2, 3).contiguous()
    wrapper = scene.prefill(layout, causal=True, window_left=30, sm_scale=0.1)
    v_scale = torch.tensor([2.0, 3.0], device=device)
    results = wrapper.run_return_lse(scene.q, cache, q_scale=2.0, k_scale=0.5, v_scale=v_scale)
    scene.check(results, window=31, scale=0.2, k_scale=0.5, v_scale=v_scale)


def test_forward_takes_its_options_at_run_time(device):
    scene = Scene(device)
    wrapper = scene.prefill()
    scene.check(wrapper.run(scene.q, scene.cache, return_lse=True), causal=False)
    results = wrapper.forward_return_lse(scene.q, scene.cache, causal=True, window_left=0)
    scene.check(results, window=1)
    assert_near(
        wrapper.forward(scene.q, scene.cache, True, sm_scale=0.3), scene.expected(scale=0.3)[0]
    )
    wrapper.end_forward()


def test_decode_with_e5m2_pages_of_one_token_and_a_padding_request(device):
    scene = Scene(device, [*DECODES, (1, 0)], E5M2, page_size=1)
    indptr, indices, last = scene.pages
    indices = torch.cat([scene.ints([-1, -1]), indices, scene.ints([-1])])
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(scene.workspace)
    wrapper.begin_forward(indptr.cpu() + 2, indices, last, *scene.shape, **scene.types)
    cache = torch.cat(scene.cache, dim=1)
    scene.check(wrapper.forward_return_lse(scene.q, cache, k_scale=0.5), k_scale=0.5)


def test_decode_verifies_several_tokens(device):
    scene = Scene(device, [(3, keys) for _, keys in MIXED])
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(scene.workspace)
    options = {"seq_lens": scene.ints(scene.keys).view(torch.uint32), "fixed_split_size": -1}
    wrapper.plan(*scene.pages, *scene.shape, **scene.types, q_len_per_req=3, **options)
    out, lse = torch.empty_like(scene.q), torch.empty(15, 6, device=device)
    assert wrapper.run(scene.q, scene.cache, out=out, lse=lse) is out
    scene.check((out, lse))


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_ragged(device, layout):
    scene = Scene(device, dtype=torch.bfloat16)
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(scene.workspace, layout)
    wrapper.plan(scene.offsets(scene.queries), scene.offsets(scene.keys), 6, 2, 64, **scene.types)
    k, v = scene.k, torch.cat([scene.k, scene.v], dim=1)[:, 2:]
    if layout == "HND":
        k, v = k.transpose(0, 1), v.transpose(0, 1)
    scene.check(wrapper.run_return_lse(scene.q, k, v), causal=False)
    scene.check(wrapper.forward_return_lse(scene.q, k, v, causal=True))


def test_batch_attention(device):
    scene = Scene(device)
    wrapper = flashinfer.BatchAttention(device=device)
    batch = (scene.offsets(scene.queries), *scene.pages[:2], scene.ints(scene.keys))
    for cap in 0.0, 2.0:
        wrapper.plan(*batch, 6, 2, 64, 64, 16, True, logits_soft_cap=cap, kv_data_type=E4M3)
        scene.check(wrapper.run(scene.q, scene.cache, logits_soft_cap=cap), cap=cap)
    with pytest.raises(ValueError, match="logits_soft_cap is 0"):
        wrapper.run(scene.q, scene.cache)


@pytest.mark.parametrize("packed", [False, True])
def test_custom_mask_replaces_the_causal_one(device, packed):
    scene = Scene(device)
    masks = [torch.rand(lengths) < 0.6 for lengths in MIXED]
    flat = {"custom_mask": torch.cat([mask.flatten() for mask in masks]).to(device)}
    if packed:
        parts = [np.packbits(mask.numpy(), bitorder="little") for mask in masks]
        flat = {"packed_custom_mask": torch.from_numpy(np.concatenate(parts)).to(device)}
    sinks = torch.linspace(-1, 3, 6, device=device)
    results = scene.prefill(causal=True, **flat).run_return_lse(scene.q, scene.cache, sinks=sinks)
    scene.check(results, causal=False, masks=masks, sinks=sinks)


def test_alibi(device):
    scene = Scene(device)
    out = scene.prefill(causal=True, pos_encoding_mode="ALIBI").run(scene.q, scene.cache)
    assert_near(out, scene.expected(slopes=SLOPES)[0])


def test_fp8_queries_select_fast_math(device):
    scene = Scene(device)
    scene.q = scene.q.to(E4M3)
    wrapper = scene.prefill(causal=True, q_data_type=E4M3, o_data_type=torch.float16)
    out, expected = wrapper.run(scene.q, scene.cache), scene.expected()[0]
    assert out.dtype == torch.float16
    assert (out.cpu() - expected).norm() <= 0.04 * expected.norm()
    assert [settings.math for _, settings, _ in wrapper._instances] == ["fast"]


def test_graph_follows_each_plan(device):
    scene = Scene(device)
    indptr, indices, last = scene.pages
    qo_indptr = scene.offsets(scene.queries)
    buffers = [torch.empty_like(x) for x in (qo_indptr, *scene.pages)]
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(scene.workspace, "NHD", True, *buffers)
    assert wrapper.is_cuda_graph_enabled
    wrapper.plan(qo_indptr, scene.offsets([1] * 5), indices, last, *scene.shape, **scene.types)
    wrapper.forward(scene.q, scene.cache, causal=True)
    replay = replayable(device, lambda: wrapper.forward(scene.q, scene.cache, causal=True))
    wrapper.plan(qo_indptr, *scene.pages, *scene.shape, **scene.types)
    assert_near(replay(), scene.expected()[0])
    with pytest.raises(ValueError, match="batch size is 5, not 4"):
        wrapper.plan(qo_indptr[:5], indptr[:5], indices, last[:4], *scene.shape, **scene.types)
    with pytest.raises(ValueError, match="max_query_tokens is 58"):
        wrapper.plan(2 * qo_indptr, *scene.pages, *scene.shape, **scene.types)


def test_run_under_torch_compile(device):
    scene = Scene(device)
    wrapper = scene.prefill(causal=True)
    run = torch.compile(wrapper.run, fullgraph=True, backend="aot_eager")
    scene.check(run(scene.q, scene.cache, k_scale=0.5, return_lse=True), k_scale=0.5)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.float16], ids=str)
def test_append(device, dtype):
    scene = Scene(device, dtype=dtype)
    indptr, indices, last = scene.pages
    lengths = flashinfer.get_seq_lens(indptr, last, 16)
    new = [
        torch.cat(
            [x[-n:] for x, n in zip(half.split(scene.keys), scene.queries, strict=True)]
            + [half[:2]]
        )
        for half in (scene.k, scene.v)
    ]
    places = flashinfer.get_batch_indices_positions(scene.offsets(scene.queries), lengths, 60)
    assert places[0][-6:].tolist() == [3, 4, 4, 4, -1, -1]
    assert places[1][-6:].tolist() == [95, 67, 68, 69, 0, 0]

    expected = torch.stack(scene.cache, dim=1).float()
    cache = expected.clone()
    for slots, count in zip(scene.slots, scene.queries, strict=True):
        cache[slots[-count:] // 16, :, slots[-count:] % 16] = 0
    cache = cache.to(dtype).transpose(2, 3)
    flashinfer.append_paged_kv_cache(*new, *places, cache, indices, indptr, last, "HND")
    torch.testing.assert_close(
        cache.transpose(2, 3).float(), expected, atol=0, rtol=0, equal_nan=True
    )


@pytest.mark.parametrize(("request_index", "position"), [(5, 0), (-2, 0), (0, 32), (1, -1)])
def test_append_never_follows_a_bad_place(device, request_index, position):
    scene = Scene(device, dtype=torch.bfloat16)
    indptr, indices, last = scene.pages
    cache = torch.stack(scene.cache, dim=1).zero_()
    places = scene.ints([request_index]), scene.ints([position])
    arguments = (scene.k[:1], scene.v[:1], *places, cache, indices, indptr, last)
    if device == "cpu":
        with pytest.raises(
            ValueError, match=f"{request_index} has no page for position {position}"
        ):
            flashinfer.append_paged_kv_cache(*arguments)
    else:
        flashinfer.append_paged_kv_cache(*arguments)
    assert not cache.any()


@pytest.mark.parametrize("count", [1, 2, 70])
def test_merge(device, count):
    torch.manual_seed(0)
    v, s = torch.randn(5, count, 3, 64).half().to(device), 4 * torch.randn(5, count, 3).to(device)
    total = s.exp2().sum(1)
    expected = ((s.exp2() / total[:, None])[..., None] * v).sum(1).cpu()
    merged = [flashinfer.merge_states(v, s)]
    if count == 2:
        merged.append(flashinfer.merge_state(v[:, 0], s[:, 0], v[:, 1], s[:, 1]))
    for out, lse in merged:
        assert_near(out, expected)
        assert_lse_near(lse, total.log2().cpu())


@pytest.mark.parametrize(
    ("plan", "run", "error", "message"),
    [
        ({"pos_encoding_mode": "ROPE_LLAMA"}, {}, NotImplementedError, "ROPE_LLAMA"),
        ({"pos_encoding_mode": "ALIBI", "logits_soft_cap": 9}, {}, NotImplementedError, "soft_cap"),
        ({"pos_encoding_mode": "ALIBI"}, {"return_lse": True}, NotImplementedError, "return_lse"),
        ({"rope_theta": 1e4}, {}, NotImplementedError, "rope_theta"),
        ({"head_dim_vo": 32}, {}, NotImplementedError, "head_dim_vo"),
        ({"fixed_split_size": 0}, {}, ValueError, "fixed_split_size is 0"),
        ({"use_token_head_sf": True}, {}, NotImplementedError, "use_token_head_sf"),
        ({"v_sf_swizzled": True}, {}, NotImplementedError, "v_sf_swizzled"),
        ({"has_sinks": True}, {}, ValueError, "no sinks, but plan's has_sinks is True"),
        ({"has_sinks": False}, {"sinks": torch.ones(6)}, ValueError, "has_sinks is False"),
        ({}, {"lse_base": "e"}, ValueError, "lse_base is 'e'"),
        ({}, {"lse_layout": "NHD"}, ValueError, "lse_layout is 'NHD'"),
        ({}, {"lse_layout": "HN", "lse": torch.ones(58, 6)}, ValueError, r"needs \[6, 58]"),
        ({"prefix_len_ptr": torch.zeros(5)}, {}, NotImplementedError, "prefix_len_ptr"),
        ({"q_data_type": E4M3}, {}, NotImplementedError, "o_data_type torch.float8_e4m3fn"),
        ({"kv_data_type": torch.uint8}, {}, ValueError, "keys and values are torch.uint8"),
        ({"seq_lens": torch.ones(5).int()}, {}, ValueError, "seq_lens disagree"),
        ({"custom_mask": torch.ones(3).bool()}, {}, ValueError, "the mask has 3 bits"),
        ({"q_data_type": "float16"}, {}, ValueError, "q is torch.bfloat16"),
        ({"kv_data_type": E5M2}, {}, ValueError, "the plan is for fp8_e5m2"),
        ({}, {"q_scale": torch.ones(6)}, NotImplementedError, "q_scale for each head"),
        ({}, {"window_left": 3}, ValueError, "window_left is 3"),
        ({}, {"kv_cache_sf": torch.ones(1)}, NotImplementedError, "kv_cache_sf"),
    ],
)
def test_refusals(plan, run, error, message):
    scene = Scene("cpu")
    with pytest.raises(error, match=message):
        scene.prefill(**plan).run(scene.q, scene.cache, **run)


@pytest.mark.parametrize(
    ("array", "value", "message"),
    [
        (0, 99, "page_offsets fall"),
        (1, -1, "names page -1"),
        (1, 220, "needs 221 pages"),
        (2, 17, "hold only 48"),
        (2, -1, "last_page_len holds -1"),
    ],
)
def test_malformed_page_table(array, value, message):
    scene = Scene("cpu")
    scene.pages[array][1] = value
    with pytest.raises(ValueError, match=message):
        scene.prefill().run(scene.q, scene.cache)


def test_example_agrees_with_itself_across_devices(device, tmp_path, monkeypatch, capsys):
    script = str(Path(__file__).parents[2] / "examples" / "flashinfer_batches.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, flashinfer.__name__, "cpu.pt", "--device", "cpu"])
    runpy.run_path(script, run_name="__main__")
    sys.argv[2:] = ["again.pt", "--device", device, "--compare", "cpu.pt"]
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(script, run_name="__main__")
    assert "custom mask" in capsys.readouterr().out
