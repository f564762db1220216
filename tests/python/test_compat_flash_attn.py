"""`octavo.compat.flash_attn` against plain PyTorch."""

import pytest
import torch
from oracle import Requests, assert_lse_near, assert_near

from octavo.compat.flash_attn import check, flash_attn_varlen_func, flash_attn_with_kvcache

MIXED = [(1, 17), (33, 33), (1, 700), (20, 7), (3, 70)]
UNIFORM = [(2, 17), (2, 2), (2, 300)]


def varlen(scene, **options):
    offsets = scene.offsets(scene.queries), scene.offsets(scene.keys)
    return flash_attn_varlen_func(scene.q, scene.k, scene.v, *offsets, 33, 700, **options)


@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        ({}, {"causal": False}),
        ({"causal": True, "softmax_scale": 0.2}, {"scale": 0.2}),
        ({"window_size": (15, 0)}, {"window": 16}),
        ({"window_size": (15, -1)}, {"window": 16, "causal": False}),
    ],
    ids=str,
)
def test_varlen(device, options, meaning):
    scene = Requests(device, MIXED)
    out, lse, _ = varlen(scene, return_attn_probs=True, **options)
    expected, expected_lse = scene.expected(**meaning)
    assert_near(out, expected)
    assert_lse_near(lse, expected_lse.T)


def test_soft_cap_and_alibi(device):
    scene = Requests(device, MIXED)
    slopes = torch.linspace(0, 0.3, 6, device=device)
    out = varlen(scene, softcap=2.0, alibi_slopes=slopes.repeat(5, 1))
    assert_near(out, scene.expected(causal=False, cap=2, slopes=slopes)[0])


def test_varlen_over_fp8_pages_as_engines_call_it(device):
    scene = Requests(device, MIXED, torch.float8_e4m3fn)
    scales = torch.tensor([[2.0, 0.5], [0.25, 1.5], [3.0, 3.0]], device=device)
    q_descale, k_descale, v_descale = (row.expand(5, 2) for row in scales)
    out = torch.empty_like(scene.q)
    flash_attn_varlen_func(
        q=scene.q,
        k=scene.k_pages,
        v=scene.v_pages,
        out=out,
        cu_seqlens_q=scene.offsets(scene.queries),
        max_seqlen_q=33,
        seqused_k=scene.ints(scene.keys),
        max_seqlen_k=700,
        causal=True,
        block_table=scene.table.to(device),
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
    )
    assert_near(out, scene.expected(k_scale=scales[0] * scales[1], v_scale=scales[2])[0])


@pytest.mark.parametrize("paged", [True, False], ids=["block_table", "cache_batch_idx"])
def test_kvcache_appends_and_attends(device, paged):
    scene = Requests(device, UNIFORM, page_size=16 if paged else 320)
    table = scene.table.to(device)
    places = {"block_table": table} if paged else {"cache_batch_idx": table[:, 0]}
    newest = torch.stack([slots[-2:] for slots in scene.slots]).to(device)
    new = [half.flatten(0, 1)[newest] for half in (scene.k_pages, scene.v_pages)]
    for half in scene.k_pages, scene.v_pages:
        half.flatten(0, 1)[newest] = torch.nan
    out, lse = flash_attn_with_kvcache(
        scene.q.view(3, 2, 6, 64),
        scene.k_pages,
        scene.v_pages,
        *new,
        cache_seqlens=scene.ints(scene.keys) - 2,
        causal=True,
        return_softmax_lse=True,
        **places,
    )
    expected, expected_lse = scene.expected()
    assert_near(out, expected.view(3, 2, 6, 64))
    assert_lse_near(lse, expected_lse.view(3, 2, 6).transpose(1, 2))


@pytest.mark.parametrize("cache_seqlens", [None, 40])
def test_kvcache_with_equal_lengths(device, cache_seqlens):
    scene = Requests(device, [(1, 40)] * 3)
    k, v = scene.k.view(3, 40, 2, 64), scene.v.view(3, 40, 2, 64)
    out = flash_attn_with_kvcache(scene.q[:, None], k, v, cache_seqlens=cache_seqlens, num_splits=1)
    assert_near(out[:, 0], scene.expected()[0])


def decode_step(scene, lengths, table):
    q, new = scene.q[:, None], torch.zeros_like(scene.k[:3, None])
    pages = scene.k_pages, scene.v_pages
    return flash_attn_with_kvcache(q, *pages, new, new, cache_seqlens=lengths, block_table=table)


@pytest.mark.gpu
def test_a_call_never_waits_and_can_be_captured():
    scene = Requests("cuda", [(1, 17), (1, 40), (1, 300)])
    lengths, table = scene.ints([3, 3, 3]), scene.table.cuda()
    decode_step(scene, lengths, table)
    torch.cuda.set_sync_debug_mode("error")
    try:
        decode_step(scene, lengths, table)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = decode_step(scene, lengths, table)
    lengths.copy_(scene.ints(scene.keys) - 1)
    graph.replay()
    assert out.isfinite().all()
    assert torch.equal(out, decode_step(scene, lengths, table))


def test_a_bad_length_writes_nothing_of_its_request_and_is_reported(device):
    scene = Requests(device, [(1, 17)] * 3)
    before = scene.k_pages.clone()

    def step():
        decode_step(scene, scene.ints([-1, 32, 2**31 - 1]), scene.table.to(device))
        scene.q.cpu()  # waits for a GPU
        check()

    with pytest.raises(ValueError, match="request 0 has a kv length of -1"):
        step()
    torch.testing.assert_close(scene.k_pages, before, atol=0, rtol=0, equal_nan=True)


def kvcache(scene, **options):
    k, v = torch.zeros(2, 1, 8, 2, 64).bfloat16()
    return flash_attn_with_kvcache(scene.q[None, :1], k, v, **options)


NEW = {"k": torch.ones(1, 1, 2, 64).bfloat16(), "v": torch.ones(1, 1, 2, 64).bfloat16()}


@pytest.mark.parametrize(
    ("call", "options", "error", "message"),
    [
        (varlen, {"dropout_p": 0.1}, NotImplementedError, "dropout_p"),
        (varlen, {"window_size": (4, 4)}, NotImplementedError, "window_size to the right"),
        (varlen, {"k_descale": torch.rand(5, 2)}, NotImplementedError, "differ between requests"),
        (varlen, {"seqused_k": torch.full((5,), 20)}, ValueError, "20 keys, but kv_offsets"),
        (kvcache, {"rotary_cos": torch.ones(8, 32)}, NotImplementedError, "rotary_cos"),
        (kvcache, {"cache_leftpad": torch.ones(1)}, NotImplementedError, "cache_leftpad"),
        (
            kvcache,
            {"cache_batch_idx": torch.tensor([1])},
            ValueError,
            "page 1, but the cache has 1",
        ),
        (kvcache, {"cache_batch_idx": torch.tensor([0, 0])}, ValueError, "cache_batch_idx has 2"),
        (kvcache, {"block_table": torch.zeros(2, 1).int()}, ValueError, "block_table has 2"),
        (kvcache, NEW, ValueError, "need cache_seqlens"),
        (kvcache, NEW | {"v": NEW["v"][:0], "cache_seqlens": 1}, ValueError, "must have one shape"),
        (kvcache, NEW | {"cache_seqlens": 8}, ValueError, "9 keys, but its 1 pages hold only 8"),
        (kvcache, NEW | {"cache_seqlens": -1}, ValueError, "cache_seqlens holds -1"),
        (kvcache, NEW | {"cache_seqlens": torch.tensor([-1])}, ValueError, "kv length of -1"),
        (kvcache, {"cache_seqlens": torch.tensor([2**32 + 1])}, ValueError, "outside 0 to 2"),
    ],
)
def test_refusals(call, options, error, message):
    with pytest.raises(error, match=message):
        call(Requests("cpu", MIXED), **options)


def test_there_is_no_backward_pass():
    scene = Requests("cpu", MIXED)
    scene.q.requires_grad_()
    with pytest.raises(NotImplementedError, match="no backward pass"):
        varlen(scene)
