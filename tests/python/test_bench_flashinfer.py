"""The benchmark's calls of FlashInfer, with Octavo's attention standing in for its kernels."""

import sys
from types import SimpleNamespace

import pytest
import torch

from octavo.attention import Attention, KvCache
from octavo.bench._attention import flashinfer as peer
from octavo.bench._attention import flashinfer_calls
from octavo.bench._attention.problem import Problem
from octavo.bench._attention.workloads import Requests, Workload
from octavo.compat import flashinfer


def attend(q, halves, offsets, lengths, table, scale, out, mask=None):
    cache = KvCache(*halves)
    options = {} if mask is None else {"causal": False, "custom_mask": "tree"}
    attention = Attention(cache, num_heads=q.shape[1], **options)
    attention.plan(offsets, lengths, torch.arange(len(table) + 1) * table.shape[1], table.flatten())
    attention.run(q, cache, out, softmax_scale=scale, mask=mask)


def xqa(q, cache, workspace, table, lengths, longest, bmm1_scale, out, q_len_per_req=1, mask=None):
    assert longest == lengths.max() and (mask is None) == (q_len_per_req == 1)
    if mask is not None:
        assert (mask.dtype, mask.shape) == (torch.uint16, (len(table), q_len_per_req, 2))
        mask = (mask.view(torch.int32).flatten(0, 1) >> torch.arange(q_len_per_req) & 1).bool()
    halves = cache if isinstance(cache, tuple) else cache.unbind(1)
    offsets = torch.arange(len(table) + 1) * q_len_per_req
    attend(q, halves, offsets, lengths, table, bmm1_scale, out.view(q.shape), mask)


def fmha_v2(qkv, input_layout, **keywords):
    (q, cache), given = qkv, SimpleNamespace(**keywords)
    assert q.dtype == cache.dtype and given.max_q_len == given.cum_seq_lens_q.diff().max()
    batch = (given.cum_seq_lens_q, given.cum_seq_lens_kv.diff(), given.block_tables)
    attend(q, cache.unbind(1), *batch, given.bmm1_scale, given.out)


@pytest.fixture(autouse=True)
def library(monkeypatch):
    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper
    stand_in = SimpleNamespace(
        BatchAttention=flashinfer.BatchAttention,
        BatchDecodeWithPagedKVCacheWrapper=flashinfer.BatchDecodeWithPagedKVCacheWrapper,
        BatchPrefillWithPagedKVCacheWrapper=lambda *arguments, backend: paged(*arguments),
        decode=SimpleNamespace(xqa_batch_decode_with_kv_cache=xqa),
        prefill=SimpleNamespace(trtllm_fmha_v2_prefill=fmha_v2),
    )
    monkeypatch.setitem(sys.modules, "flashinfer", stand_in)
    monkeypatch.setattr(flashinfer_calls, "_WORKSPACE_BYTES", 1)


@pytest.mark.parametrize(
    ("requests", "dtype", "fast", "among", "count"),
    [
        ([(2, 20, 45), (3, 1, 70), (1, 33, 33)], "fp8_e4m3", True, "XQA + FP8 FMHA v2", 14),
        ([(2, 20, 45), (3, 1, 70)], "fp8_e4m3", False, "decode + prefill", 4),
        ([(2, 20, 45), (3, 1, 70)], "bfloat16", False, "XQA + FMHA v2", 9),
        ([(2, 4, 45), (1, 4, 70)], "fp8_e4m3", False, "XQA", 3),
        ([(2, 9, 45)], "fp8_e4m3", False, "prefill", 2),
        ([(2, 9, 45), (1, 33, 33)], "fp8_e4m3", True, "XQA + FP8 cuDNN", 8),
    ],
)
def test_every_way_computes_the_problem(requests, dtype, fast, among, count):
    workload = Workload("w", tuple(Requests(*row) for row in requests), heads=8, kv_heads=2)
    problem = Problem(workload, dtype, head_dim=64, page_size=16, device="cpu")
    ways = peer.ways(problem, fp8_math=fast)
    assert among in ways and len(ways) == count
    for name, way in ways.items():
        attempt = way()
        attempt.run(attempt.cache)
        assert problem.error_of(attempt.output()) < (0.06 if "FP8" in name else 0.005), name
