"""vLLM on Octavo's back end, with every call of every layer held to plain PyTorch."""

import gc
import pickle
import subprocess
import sys
import weakref
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
import vllm
from huggingface_hub import hf_hub_download
from oracle import Requests, assert_near, attend
from vllm.config import AttentionConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.layers.attention.chunked_local_attention import (
    create_chunked_local_attention_backend,
)
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import AttentionSpec

from octavo.attention import Attention
from octavo.compat.vllm import register
from octavo.compat.vllm.backend import OctavoBackend, OctavoImpl, OctavoMetadataBuilder

FORMATS = {"auto": torch.bfloat16, "fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
SCALES = (0.5, 0.125)


class Witness:
    """Keeps each slot's key and value apart from vLLM's cache, and checks each forward."""

    def __init__(self, monkeypatch, kv_cache_dtype, options_of=lambda layer: {}, scales=SCALES):
        self.scales = scales
        self.dtype = FORMATS[kv_cache_dtype]
        self.options_of = options_of
        self.query_lengths = []  # of each step
        self.batches = {}  # by layer
        self.slots = defaultdict(dict)  # by layer
        build, update, forward = (
            OctavoMetadataBuilder.build,
            OctavoImpl.do_kv_cache_update,
            OctavoImpl.forward,
        )

        def watched_build(builder, common_prefix_len, common_attn_metadata, **options):
            self.batches.update(dict.fromkeys(builder.layer_names, common_attn_metadata))
            self.query_lengths.append(common_attn_metadata.query_start_loc_cpu.diff().tolist())
            return build(builder, common_prefix_len, common_attn_metadata, **options)

        def watched_update(impl, layer, key, value, kv_cache, slot_mapping):
            self.record(layer, key, value, slot_mapping)
            update(impl, layer, key, value, kv_cache, slot_mapping)

        def watched_forward(impl, layer, query, *arguments, **options):
            out = forward(impl, layer, query, *arguments, **options)
            assert_near(out, self.expected(layer, query))
            return out

        monkeypatch.setattr(OctavoMetadataBuilder, "build", watched_build)
        monkeypatch.setattr(OctavoImpl, "do_kv_cache_update", watched_update)
        monkeypatch.setattr(OctavoImpl, "forward", watched_forward)

    def record(self, layer, key, value, slot_mapping):
        layer._k_scale.fill_(self.scales[0])  # as a calibrated checkpoint would
        layer._v_scale.fill_(self.scales[1])
        scales = torch.tensor(self.scales)[:, None, None]
        limit = torch.finfo(self.dtype).max
        stored = (torch.stack([key, value], 1) / scales).clamp(-limit, limit).to(self.dtype)
        self.slots[layer.layer_name].update(
            zip(slot_mapping.tolist(), stored.float() * scales, strict=True)
        )

    def expected(self, layer, query):
        batch, slots = self.batches[layer.layer_name], self.slots[layer.layer_name]
        queries = query.split(batch.query_start_loc_cpu.diff().tolist())
        freed = torch.zeros(2, layer.num_kv_heads, layer.head_size)  # behind a window
        outs = []
        for q, keys, pages in zip(
            queries, batch.seq_lens, batch.block_table_tensor.tolist(), strict=True
        ):
            stored = [slots.get(pages[i // 16] * 16 + i % 16, freed) for i in range(keys)]
            outs.append(attend(q, *torch.stack(stored, 1), **self.options_of(layer))[0])
        return torch.cat(outs)

    def saw_a_mixed_batch(self):
        return any(min(lengths) == 1 < max(lengths) for lengths in self.query_lengths)


def test_vllm_finds_the_plug_in():
    load_general_plugins()
    member = AttentionBackendEnum["OCTAVO"]
    assert member.get_class() is OctavoBackend
    assert register() is member


def test_the_command_line_takes_the_flags():
    flags = ["--attention-backend", "OCTAVO", "-cc.cudagraph_mode=FULL"]
    arguments = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
    assert AttentionConfig(backend=arguments.attention_backend).backend is register()
    assert arguments.compilation_config.cudagraph_mode.name == "FULL"


def test_a_spawned_worker_can_read_its_configuration():
    read = "import pickle, sys; print(pickle.load(sys.stdin.buffer).get_path())"
    child = subprocess.run(
        [sys.executable, "-c", read],
        input=pickle.dumps(register()),
        capture_output=True,
        check=True,
    )
    assert child.stdout.endswith(b"OctavoBackend\n")


def test_vllm_is_told_what_is_not_supported():
    assert not OctavoBackend.supports_head_size(72)
    assert not OctavoBackend.supports_kv_cache_dtype("nvfp4")
    assert not OctavoBackend.supports_attn_type("encoder")
    assert not OctavoBackend.supports_compute_capability(DeviceCapability(7, 5))


@pytest.mark.parametrize("kv_cache_dtype", FORMATS)
def test_real_model(make_llm, monkeypatch, kv_cache_dtype):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    for file in ("config", "generation_config", "tokenizer", "tokenizer_config"):
        hf_hub_download(name, f"{file}.json")
    model = str(Path(hf_hub_download(name, "model.safetensors")).parent)
    llm = make_llm(model, kv_cache_dtype=kv_cache_dtype)
    witness = Witness(monkeypatch, kv_cache_dtype)
    story = "Once upon a time, in a small village by the sea, there lived an old fisherman. " * 3
    prompts = ["The capital of France is", story, story + "One, two, three, four,"]
    outputs = llm.generate(prompts, vllm.SamplingParams(temperature=0, max_tokens=4))
    assert outputs[0].outputs[0].text.startswith(" Paris")
    assert outputs[2].outputs[0].text.startswith(" five")
    assert outputs[2].num_cached_tokens > 0
    assert witness.saw_a_mixed_batch()


def gemma_options(layer):
    return {"scale": 0.25, "cap": 1.5, "window": 20 if "0" in layer.layer_name else 0}


def test_windows_and_a_soft_cap(gemma, monkeypatch):
    witness = Witness(monkeypatch, "fp8", gemma_options)
    prompts = [{"prompt_token_ids": torch.randint(99, (n,)).tolist()} for n in (3, 70, 30)]
    gemma.generate(prompts, vllm.SamplingParams(temperature=0, max_tokens=6, ignore_eos=True))
    assert len(witness.slots) == 2
    assert witness.saw_a_mixed_batch()


def test_drafts_from_n_grams_are_verified(make_llm, gemma, monkeypatch):
    folder = gemma.llm_engine.vllm_config.model_config.model
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    llm = make_llm(
        folder,
        kv_cache_dtype="fp8",
        skip_tokenizer_init=True,
        speculative_config=drafts | {"prompt_lookup_max": 3},
    )
    witness = Witness(monkeypatch, "fp8", gemma_options)
    prompts = [{"prompt_token_ids": list(range(99))}, {"prompt_token_ids": [5, 6, 7] * 4}]
    llm.generate(prompts, vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
    assert any(4 in lengths for lengths in witness.query_lengths[-4:])


def test_an_eagle_drafter_takes_several_steps(make_llm, monkeypatch, tmp_path):
    for name, layers in (("target", 2), ("eagle", 1)):
        transformers.LlamaConfig(
            architectures=["LlamaForCausalLM"],
            vocab_size=99,
            hidden_size=64,
            intermediate_size=64,
            num_hidden_layers=layers,
            num_attention_heads=2,
            dtype="bfloat16",
        ).save_pretrained(tmp_path / name)
    drafts = {"method": "eagle", "model": str(tmp_path / "eagle"), "num_speculative_tokens": 3}
    llm = make_llm(
        tmp_path / "target",
        load_format="dummy",
        skip_tokenizer_init=True,
        speculative_config=drafts,
    )
    witness = Witness(monkeypatch, "auto", scales=(1, 1))
    prompts = [{"prompt_token_ids": list(range(n))} for n in (30, 14)]
    llm.generate(prompts, vllm.SamplingParams(temperature=0, max_tokens=6, ignore_eos=True))
    assert len(witness.slots) == 3
    assert [4, 4] in witness.query_lengths


class Step:
    """One step of a layer with ALiBi, sinks and per-head scales, as vLLM feeds a CUDA graph. As in
    a hybrid model, each page of the cache is followed by padding."""

    def __init__(self, llm, lengths, backend=OctavoBackend, padding_rows=0, page_size=16, **fields):
        config = llm.llm_engine.vllm_config
        name, layer = list(config.compilation_config.static_forward_context.items())[-1]
        self.scene = scene = Requests("cpu", lengths, torch.float8_e4m3fn, page_size)
        slopes, sinks = torch.linspace(0, 0.2, 6), torch.linspace(-1, 3, 6).bfloat16()
        k_scale, v_scale = torch.tensor([0.5, 2.0]), torch.tensor([4.0, 0.25])
        self.layer = SimpleNamespace(_k_scale=k_scale, _v_scale=v_scale)
        self.options = {"k_scale": k_scale, "v_scale": v_scale, "slopes": slopes, "sinks": sinks}
        self.impl = OctavoImpl(6, 64, 0.125, 2, slopes.tolist(), kv_cache_dtype="fp8", sinks=sinks)
        spec = AttentionSpec(block_size=page_size, num_kv_heads=2, head_size=64, dtype=torch.uint8)
        with mock.patch.object(layer, "impl", self.impl):
            self.builder = backend.get_builder_cls()(spec, [name], config, torch.device("cpu"))

        def padded(rows, value):
            return torch.cat([rows, rows.new_full((padding_rows, *rows.shape[1:]), value)])

        new = [slots[len(slots) - n :] for slots, n in zip(scene.slots, scene.queries, strict=True)]
        new = torch.cat(new)
        pool = torch.cat([scene.k_pages.float(), scene.v_pages.float()], -1).flatten(0, 1)
        k, v = pool[new].chunk(2, -1)
        k, v = k * k_scale[:, None], v * v_scale[:, None]
        pool[new] = torch.nan
        pages = pool.to(torch.float8_e4m3fn).view(torch.uint8).unflatten(0, (-1, page_size))
        self.cache = torch.cat([pages, pages[:, :3]], 1)[:, :page_size].transpose(1, 2)
        offsets = scene.offsets(scene.queries)
        self.batch = CommonAttentionMetadata(
            query_start_loc=offsets,
            query_start_loc_cpu=offsets,
            seq_lens=scene.ints(scene.keys),
            num_reqs=len(lengths),
            num_actual_tokens=len(new) + padding_rows,
            max_query_len=max(scene.queries),
            max_seq_len=max(scene.keys),
            block_table_tensor=scene.table,
            slot_mapping=padded(new, -1),
            **fields,
        )
        self.metadata = self.builder.build_for_cudagraph_capture(self.batch)
        self.q, k, v = (padded(rows.bfloat16(), torch.nan) for rows in (scene.q, k, v))
        self.impl.do_kv_cache_update(self.layer, k, v, self.cache, self.batch.slot_mapping)

    def run(self):
        out = torch.zeros_like(self.q)
        self.impl.forward(self.layer, self.q, None, None, self.cache, self.metadata, out)
        return out[: len(self.scene.q)]

    def assert_right(self, **options):
        assert_near(self.run(), self.scene.expected(**self.options, **options)[0])


def test_padding_requests_and_rows(gemma):
    Step(gemma, [(1, 128), (17, 40), (0, 0), (0, 0)], padding_rows=6).assert_right()


def test_a_hybrid_models_large_pages(gemma):
    Step(gemma, [(3, 1100), (17, 40)], page_size=528).assert_right()


def test_a_drafter_whose_tokens_see_each_other(gemma):
    Step(gemma, [(4, 98), (4, 34)], causal=False).assert_right(causal=False)
    with pytest.raises(NotImplementedError, match="mix causal and non-causal"):
        Step(gemma, [(4, 98), (4, 34)], causal=torch.tensor([True, False]))


def test_each_pass_reads_the_lengths_anew(gemma):
    step = Step(gemma, [(1, 98), (1, 33)])
    step.batch.seq_lens -= 1
    step.run()
    step.batch.seq_lens += 1
    step.assert_right()


def test_the_next_step_reports_a_bad_table(gemma):
    step = Step(gemma, [(1, 98), (1, 33)])
    step.batch.block_table_tensor[1, 2] = 14
    assert not step.run().any()
    with pytest.raises(ValueError, match="request 1 names page 14, but the cache has 14 pages"):
        step.builder.build(0, step.batch)


def test_a_cache_that_vllm_drops_is_freed(gemma):
    step = Step(gemma, [(1, 98)])
    step.run()
    memory = weakref.ref(step.cache.untyped_storage())
    step.cache = None
    gc.collect()
    assert memory() is None


def test_math_is_chosen_in_the_additional_config(gemma, monkeypatch):
    extra = gemma.llm_engine.vllm_config.additional_config
    monkeypatch.setitem(extra, "octavo_math", "fast")
    with mock.patch("octavo.compat._settings.Attention", wraps=Attention) as made:
        Step(gemma, [(1, 98)]).assert_right()
    assert made.call_args.kwargs["math"] == "fast"
    monkeypatch.setitem(extra, "octavo_math", "quick")
    with pytest.raises(ValueError, match="math is 'quick'"):
        Step(gemma, [(1, 98)])


def test_chunked_local_attention_makes_more_requests_than_the_scheduler(gemma):
    lengths = [(4, 98), (4, 34), (12, 70), (1, 128)]
    step = Step(gemma, lengths, create_chunked_local_attention_backend(OctavoBackend, 32))
    chunks = [(torch.arange(keys) // 32, queries) for queries, keys in lengths]
    step.assert_right(masks=[chunk[-queries:, None] == chunk for chunk, queries in chunks])
