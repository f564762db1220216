"""One script for two libraries: only its import differs.

python flashinfer_batches.py flashinfer theirs.pt
python flashinfer_batches.py octavo.compat.flashinfer ours.pt --compare theirs.pt
"""

import argparse
import importlib
import itertools
import sys

import torch

HEADS, KV_HEADS, HEAD_DIM, PAGES = 16, 4, 128, 400
MIXED = [(1, 17), (33, 33), (1, 1500), (70, 400), (1, 1), (4, 64)]  # query and key lengths
DECODES = [(1, keys) for _, keys in MIXED]
FORMATS = {"bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


class Batch:
    """Random queries, and keys and values on shuffled pages."""

    def __init__(self, flashinfer, device, kv_format, requests=MIXED, layout="NHD", page_size=16):
        torch.manual_seed(0)
        self.device, self.layout = device, layout
        self.workspace = torch.zeros(128 << 20, dtype=torch.uint8, device=device)
        self.types = {"q_data_type": torch.bfloat16, "kv_data_type": FORMATS[kv_format]}
        self.shape = (HEADS, KV_HEADS, HEAD_DIM, page_size)
        queries, keys = zip(*requests, strict=True)
        self.qo_indptr, self.kv_indptr = self.offsets(queries), self.offsets(keys)
        pages = PAGES * 16 // page_size
        indptr = self.offsets(-(-n // page_size) for n in keys)
        last_page_len = self.ints([(n - 1) % page_size + 1 for n in keys])
        self.table = (indptr, torch.randperm(pages).int().to(device), last_page_len)

        self.q = torch.randn(sum(queries), HEADS, HEAD_DIM).bfloat16().to(device)
        self.k, self.v = torch.randn(2, sum(keys), KV_HEADS, HEAD_DIM).to(
            device, FORMATS[kv_format]
        )
        inner = (page_size, KV_HEADS) if layout == "NHD" else (KV_HEADS, page_size)
        self.cache = torch.zeros(pages, 2, *inner, HEAD_DIM, dtype=self.k.dtype, device=device)
        places = flashinfer.get_batch_indices_positions(self.kv_indptr, self.ints(keys), sum(keys))
        flashinfer.append_paged_kv_cache(
            self.k, self.v, *places, self.cache, self.table[1], indptr, last_page_len, layout
        )

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, lengths):
        return self.ints([0, *itertools.accumulate(lengths)])


def cases(flashinfer, device):
    """Yields each case's name and its results."""

    def prefill(batch, scales=None, **options):
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            batch.workspace, batch.layout, backend="fa2"
        )
        wrapper.plan(batch.qo_indptr, *batch.table, *batch.shape, **batch.types, **options)
        return wrapper.run(batch.q, batch.cache, return_lse=True, **(scales or {}))

    def decode(batch, **options):
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            batch.workspace, batch.layout, use_tensor_cores=True, backend="fa2"
        )
        wrapper.begin_forward(*batch.table, *batch.shape, **batch.types, **options)
        halves = batch.cache.unbind(1)
        return wrapper.forward_return_lse(batch.q, halves, k_scale=0.7, v_scale=2.0, **options)

    for kv_format, layout in itertools.product(FORMATS, ["NHD", "HND"]):
        name = f"{kv_format} {layout}"
        window = {"window_left": 100} if kv_format == "e5m2" else {}
        mixed = Batch(flashinfer, device, kv_format, layout=layout)
        yield f"{name} append", [mixed.cache.float().flatten(1).sum(1), mixed.cache[:20].float()]
        yield f"{name} mixed {window}", prefill(mixed, causal=True, **window)
        scales = {"q_scale": 1.5, "k_scale": 0.25, "v_scale": 0.5}
        yield f"{name} not causal, scales {window}", prefill(mixed, scales, sm_scale=0.2, **window)
        decodes = Batch(flashinfer, device, kv_format, DECODES, layout, page_size=1)
        yield f"{name} decode, pages of 1 {window}", decode(decodes, **window)

    batch = Batch(flashinfer, device, "e5m2")
    for window_left in 0, 15, 16, 399:
        yield f"window_left {window_left}", prefill(batch, causal=True, window_left=window_left)

    ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(batch.workspace, backend="fa2")
    offsets = (batch.qo_indptr, batch.kv_indptr)
    ragged.plan(*offsets, *batch.shape[:3], causal=True, window_left=200, **batch.types)
    yield "ragged", ragged.run(batch.q, batch.k, batch.v, return_lse=True)

    outs = torch.randn(7, 40, HEADS, HEAD_DIM).bfloat16().to(device)
    lses = 3 * torch.randn(7, 40, HEADS).to(device)
    yield "merge_states", flashinfer.merge_states(outs, lses)
    yield "merge_state", flashinfer.merge_state(outs[0], lses[0], outs[1], lses[1])

    batch = Batch(flashinfer, device, "e4m3")
    mask = torch.rand(sum(queries * keys for queries, keys in MIXED)) < 0.7
    mask[-257] = True  # the request with one key sees it
    yield "custom mask, soft cap", prefill(batch, custom_mask=mask.to(device), logits_soft_cap=2.0)

    single = flashinfer.BatchAttention(device=device)
    table = (batch.qo_indptr, *batch.table[:2], batch.kv_indptr.diff())
    single.plan(*table, HEADS, KV_HEADS, HEAD_DIM, HEAD_DIM, 16, causal=True, **batch.types)
    yield "BatchAttention", single.run(batch.q, batch.cache, k_scale=0.5, v_scale=2.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", help="flashinfer or octavo.compat.flashinfer")
    parser.add_argument("results", help="the file to write")
    parser.add_argument("--compare", metavar="RESULTS", help="another run's file")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    flashinfer = importlib.import_module(arguments.module)
    ours = {
        name: [x.float().cpu() for x in results]
        for name, results in cases(flashinfer, arguments.device)
    }
    torch.save(ours, arguments.results)
    if arguments.compare:
        theirs = torch.load(arguments.compare)
        agree = True
        for name, results in ours.items():
            errors = [(a - b).norm() / b.norm() for a, b in zip(results, theirs[name], strict=True)]
            print(f"{name:55}", *(f"{error:8.3%}" for error in errors))
            agree &= all(error < 0.005 for error in errors)  # BF16 rounds each side by 0.2%
        sys.exit(0 if agree else "the results differ")


if __name__ == "__main__":
    main()
