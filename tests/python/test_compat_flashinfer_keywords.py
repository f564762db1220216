"""The keywords that FlashInfer 0.7.8 has and 0.6.18 had not, against plain PyTorch."""

import inspect
import math

import pytest
import torch
from flashinfer_scene import DECODES, MIXED, SLOPES, Scene, replayable
from oracle import assert_lse_near, assert_near, attend

from octavo.compat import flashinfer

Paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper
Ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper
Decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper

LSE = {"lse_base": "log2", "lse_layout": "NH"}
FORMATS = {"use_token_head_sf": False, "v_sf_swizzled": False, "has_sinks": None}
# The constructor's, plan's and run's, in FlashInfer's order and with its defaults.
KEYWORDS = {
    Paged: (
        {"variant_owns_mask": False, "max_total_num_rows": None, "batch_invariant": False},
        {"uniform_q_len": None, **FORMATS},
        LSE,
    ),
    Ragged: (
        {"variant_owns_mask": False, "batch_invariant": False},
        {"qo_indptr_cpu": None, "kv_indptr_cpu": None, "uniform_q_len": None}
        | {"use_token_head_sf": False, "has_sinks": None},
        LSE,
    ),
    Decode: ({"jit_kwargs": None, "batch_invariant": False}, {"is_causal": None, **FORMATS}, {}),
}


def through(kind, scene, made=None, planned=None, run=None):
    """The output and LSE of a causal batch, with more keywords for each of the three calls."""
    wrapper, queries = kind(scene.workspace, **made or {}), scene.offsets(scene.queries)
    options = scene.types | ({} if kind is Decode else {"causal": True}) | (planned or {})
    if kind is Ragged:
        wrapper.plan(queries, scene.offsets(scene.keys), *scene.shape[:3], **options)
        return wrapper.run_return_lse(scene.q, scene.k, scene.v, **run or {})
    wrapper.plan(*[queries] * (kind is Paged), *scene.pages, *scene.shape, **options)
    wrapper.prewarm_paged_kv_stride_variant()
    return wrapper.run_return_lse(scene.q, scene.cache, **run or {})


@pytest.mark.parametrize("kind", KEYWORDS)
def test_every_keyword_at_its_default(device, kind):
    scene = Scene(device, DECODES)
    scene.check(through(kind, scene, *KEYWORDS[kind]))
    for method, keywords in zip((kind, kind.plan, kind.run), KEYWORDS[kind], strict=True):
        parameters = inspect.signature(method).parameters.values()
        ours = [(p.name, p.default) for p in parameters if p.name in keywords]
        assert ours == list(keywords.items())


@pytest.mark.parametrize("kind", KEYWORDS)
def test_heads_of_512(device, kind):
    scene = Scene(device, DECODES if kind is Decode else MIXED, head_dim=512)
    scene.check(through(kind, scene))


@pytest.mark.parametrize("kind", [Paged, Ragged])
@pytest.mark.parametrize("given", [False, True])
def test_natural_lse_by_head(device, kind, given):
    scene = Scene(device)
    buffer = torch.empty(6, 58, device=device) if given else None
    _, lse = through(kind, scene, run={"lse_base": "ln", "lse_layout": "HN", "lse": buffer})
    assert lse.is_contiguous() and (lse is buffer) == given
    assert_lse_near(lse, scene.expected()[1].T)


def test_offsets_are_read_from_their_host_copies(device):
    scene = Scene(device)
    offsets = [scene.offsets(lengths) for lengths in (scene.queries, scene.keys)]
    copies = {"qo_indptr_cpu": offsets[0].cpu(), "kv_indptr_cpu": offsets[1].cpu()}
    wrapper = Ragged(scene.workspace)
    wrapper.plan(*map(torch.zeros_like, offsets), 6, 2, 64, **scene.types, **copies)
    scene.check(wrapper.run_return_lse(scene.q, scene.k, scene.v), causal=False)
    with pytest.raises(ValueError, match=r"kv_indptr_cpu is \[6], but kv_indptr \[5]"):
        wrapper.plan(offsets[0], offsets[1][:5], 6, 2, 64, **copies)


def test_drafts_that_are_not_causal(device):
    scene = Scene(device, [(3, keys) for _, keys in MIXED])
    planned = {"q_len_per_req": 3, "is_causal": False}
    scene.check(through(Decode, scene, planned=planned), causal=False)


def test_a_graph_wrapper_has_room_for_max_total_num_rows(device):
    scene = Scene(device)
    batch = (scene.offsets(scene.queries), *scene.pages)
    wrapper = Paged(scene.workspace, "NHD", True, *batch, max_total_num_rows=58)
    wrapper.plan(scene.offsets([1] * 5), *scene.pages, *scene.shape, **scene.types, uniform_q_len=1)
    wrapper.plan(*batch, *scene.shape, **scene.types)
    replay = replayable(device, lambda: wrapper.run_return_lse(scene.q, scene.cache))
    scene.check(replay(), causal=False)
    with pytest.raises(NotImplementedError, match="ALIBI must be causal in CUDA-graph mode"):
        wrapper.plan(*batch, *scene.shape, **scene.types, pos_encoding_mode="ALIBI")
    with pytest.raises(ValueError, match="needs use_cuda_graph"):
        Paged(scene.workspace, max_total_num_rows=58)


@pytest.mark.parametrize("kind", KEYWORDS)
@pytest.mark.parametrize(
    ("made", "planned"), [({"batch_invariant": True}, {}), ({}, {"fixed_split_size": 4})]
)
def test_a_token_has_the_same_bits_in_a_batch_and_alone(device, kind, made, planned):
    scene = Scene(device, [(1, 700), (1, 17)] if kind is Decode else [(20, 700), (3, 70)])
    together = through(kind, scene, made, planned)
    scene.check(together)
    last = scene.queries[0] - 1
    alone = Ragged(scene.workspace, **made)
    alone.plan(scene.offsets([1]), scene.offsets([700]), *scene.shape[:3], **scene.types, **planned)
    results = alone.run_return_lse(scene.q[last : last + 1], scene.k[:700], scene.v[:700])
    assert all(torch.equal(one[0], all_[last]) for one, all_ in zip(results, together, strict=True))


@pytest.mark.parametrize("kind", [Paged, Ragged])
def test_a_variant_is_refused(kind):
    with pytest.raises(NotImplementedError, match="variant_owns_mask"):
        kind(torch.empty(1), variant_owns_mask=True)


@pytest.mark.parametrize(("window", "masked"), [(0, False), (9, False), (0, True)])
def test_alibi_goes_on_rising_past_a_token(device, window, masked):
    lengths = [*MIXED, (40, 7)]
    scene = Scene(device, lengths)
    masks = [torch.rand(size) < (0.6 if masked else 1) for size in lengths]
    flat = torch.cat([mask.flatten() for mask in masks]).to(device) if masked else None
    wrapper = scene.prefill(pos_encoding_mode="ALIBI", window_left=window - 1, custom_mask=flat)

    # One more channel holds each head's slope in Q, and each key's index in K.
    scale = 1 / math.sqrt(64)
    slopes = torch.tensor(SLOPES)[:, None].expand(len(scene.q), 6, 1) / scale
    indices = torch.cat([torch.arange(keys) for keys in scene.keys])[:, None, None].expand(-1, 2, 1)
    q = torch.cat([scene.q.cpu().float(), slopes], dim=2).split(scene.queries)
    k = torch.cat([scene.k.cpu().float(), indices], dim=2).split(scene.keys)
    expected = [
        attend(*qkv, causal=False, window=window, scale=scale, mask=mask)[0]
        for *qkv, mask in zip(q, k, scene.v.split(scene.keys), masks, strict=True)
    ]
    assert_near(wrapper.run(scene.q, scene.cache), torch.cat(expected))
