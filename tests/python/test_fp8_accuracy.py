"""FP8 checkpoints against transformers in FP32, with the same rounding of activations and cache.

The yardstick is that oracle's own error in BF16. Run with -s to see the ratios.
"""

import json
import random

import pytest
import torch
import transformers
from fp8_checkpoints import FORMATS, KV_HEADS, SHAPE, edit_tensors, quantize, save_fp8_model
from fp8_oracle import CACHE_TYPES, Oracle
from running import ids, load
from test_accuracy import Case, save_random_model

from octavo import SamplingParams
from octavo._cache.formats import Fp8Cache
from octavo._cache.scales import from_bounds
from octavo._core.model import Probe
from octavo._options import EngineOptions
from octavo._source import Source

PROMPTS = [random.Random(length).choices(range(512), k=length) for length in (150, 17)]


@pytest.fixture(scope="module", params=FORMATS)
def checkpoint(request, wide, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8") / request.param
    save_fp8_model(wide, folder, FORMATS[request.param])
    return folder


def device_of(machine):
    return "cpu" if machine == "cpu" else "cuda"


def bound_on(machine):
    """The CPU's activations are FP32, so it must beat the yardstick."""
    return 1 if machine == "cpu" else 2


def rounding_on(machine, rounding):
    """Where weights are widened, activations are not rounded."""
    is_widened = machine in ("cpu", "ampere") or (machine, rounding) == ("ada", "per_group")
    return "none" if is_widened else rounding


def worst_ratio(
    folder, machine, rounding, cache, *, oracle_folder=None, quantize=False, ranks=1, streams=2
):
    options = {"kv_cache_dtype": cache, "quantization": "fp8", "max_num_batched_tokens": 61}
    llm = load(
        folder,
        skip_tokenizer_init=True,
        device=device_of(machine),
        tensor_parallel_size=ranks,
        max_num_seqs=streams,
        **options,
    )
    rounding = rounding_on(machine, rounding)
    family = json.loads((folder / "config.json").read_text())["model_type"]
    widens_experts = machine == "ada" and "moe" in family
    assert ("widened" in llm._model.engine.weight_kinds()) == (rounding == "none" or widens_experts)
    exact, narrow = (
        Oracle(oracle_folder or folder, dtype, rounding, cache, quantize, widens_experts)
        for dtype in (torch.float32, torch.bfloat16)
    )
    label = f"{folder.name}, {machine}, {cache}"
    return ratio_to_yardstick(label, llm, exact.logprobs, narrow.logprobs)


def ratio_to_yardstick(label, llm, exact, narrow):
    """Our error over the BF16 oracle's: the larger of the ratios in RMS and at the worst entry."""
    params = SamplingParams(seed=0, max_tokens=12, ignore_eos=True, logprobs=20, prompt_logprobs=20)
    errors = []
    for output in llm.generate(list(map(ids, PROMPTS)), params, use_tqdm=False):
        tokens = [*output.prompt_token_ids, *output.outputs[0].token_ids]
        expected, yardstick = exact(tokens), narrow(tokens)
        for row, entries in enumerate([*output.prompt_logprobs[1:], *output.outputs[0].logprobs]):
            ours, listed = torch.tensor([each.logprob for each in entries.values()]), list(entries)
            errors.append(torch.stack([ours, yardstick[row, listed]]) - expected[row, listed])
    ours, theirs = torch.cat(errors, dim=1).abs()
    rms, worst = (ours.norm() / theirs.norm()).item(), (ours.max() / theirs.max()).item()
    print(f"\n{label}: rms {rms:.2f}, max {worst:.2f}")
    return max(rms, worst)


@pytest.mark.parametrize("cache", ["auto", *CACHE_TYPES])
def test_each_format_with_each_cache(checkpoint, machine, cache):
    assert worst_ratio(checkpoint, machine, FORMATS[checkpoint.name].rounding, cache) <= bound_on(
        machine
    )


@pytest.mark.parametrize("cache", ["auto", *CACHE_TYPES])
def test_quantising_while_loading(wide, machine, cache):
    assert worst_ratio(wide, machine, "per_row", cache, quantize=True) <= bound_on(machine)


@pytest.mark.parametrize("cache", ["auto", *CACHE_TYPES])
@pytest.mark.parametrize(("family", "name"), [("qwen2", "autofp8"), ("qwen3", "block")])
def test_biases_norms_and_tied_embeddings(tmp_path, family, name, cache):
    save_random_model(Case(family, SHAPE | {"tie_word_embeddings": True}, {}), tmp_path / "wide")
    save_fp8_model(tmp_path / "wide", tmp_path / family, FORMATS[name])
    assert worst_ratio(tmp_path / family, "cpu", FORMATS[name].rounding, cache) <= bound_on("cpu")


def test_a_short_last_block_of_scales(machine, tmp_path):
    save_random_model(Case("llama", SHAPE | {"hidden_size": 320}, {}), tmp_path / "wide")
    save_fp8_model(tmp_path / "wide", tmp_path / "block", FORMATS["block"])
    assert worst_ratio(tmp_path / "block", machine, "per_group", "auto") <= bound_on(machine)


def test_an_fp8_output_head(wide, machine, tmp_path):
    def quantize_head(tensors):
        head = quantize(tensors["lm_head.weight"].float(), "row")
        tensors["lm_head.weight"], tensors["lm_head.weight_scale"] = head

    save_fp8_model(wide, tmp_path / "head", FORMATS["compressed"])
    edit_tensors(tmp_path / "head", quantize_head)
    assert worst_ratio(tmp_path / "head", machine, "per_row", "auto") <= bound_on(machine)


@pytest.mark.parametrize(
    ("tensor", "factor"), [("v_proj.weight_scale", 1.2), ("k_scale", 0.05), ("v_scale", 0.05)]
)
def test_the_bound_notices_one_wrong_scale(wide, tmp_path, tensor, factor):
    for name in ("right", "wrong"):
        save_fp8_model(wide, tmp_path / name, FORMATS["autofp8"])
    edit_tensors(tmp_path / "wrong", lambda t: t[f"model.layers.0.self_attn.{tensor}"].mul_(factor))
    assert (
        worst_ratio(tmp_path / "wrong", "cpu", "fixed", "fp8", oracle_folder=tmp_path / "right") > 2
    )


@pytest.mark.parametrize("cache", CACHE_TYPES)
def test_the_stored_codes_carry_the_checkpoints_kv_scales(checkpoint, machine, cache):
    form, tokens = FORMATS[checkpoint.name], PROMPTS[0]
    options = EngineOptions(checkpoint, device=device_of(machine), skip_tokenizer_init=True)
    source = Source(options)
    formats = Fp8Cache(source).formats("fp8_e4m3" if cache == "fp8" else cache)
    probe = Probe(source.spec(), source.device, source.weights, len(tokens))
    probe.run(tokens, formats)

    oracle = Oracle(checkpoint, torch.float32, rounding_on(machine, form.rounding), cache)
    if not form.kv_name:
        for attention, scales in zip(oracle.attentions, from_bounds(source), strict=True):
            attention.kv_scales = torch.tensor([scales.k, scales.v])[..., None, None]
    oracle.logprobs(tokens)
    for layer, attention in enumerate(oracle.attentions):
        expected = torch.cat(attention.codes).reshape(2 * KV_HEADS, -1)
        stored = torch.tensor(probe.stored(layer)).reshape(expected.shape)
        assert stored.norm(dim=1) == pytest.approx(expected.norm(dim=1), rel=0.02)
        if layer == 0:  # Deeper down, earlier roundings have moved many numbers by a code.
            assert (stored == expected).float().mean() > 0.8


@pytest.mark.parametrize(
    ("scheme", "rounding"),
    [("FP8", "fixed"), ("FP8_DYNAMIC", "per_row"), ("FP8_BLOCK", "per_group")],
)
def test_checkpoints_that_compressed_tensors_wrote(wide, machine, tmp_path, scheme, rounding):
    save_with_compressed_tensors(wide, tmp_path / scheme, scheme)
    for cache in ("auto", *CACHE_TYPES):
        assert worst_ratio(tmp_path / scheme, machine, rounding, cache) <= bound_on(machine)


def save_with_compressed_tensors(wide, folder, scheme):
    """The library lays out, rounds and describes. Choosing the scales is not its job."""
    library = pytest.importorskip("compressed_tensors")
    schemes = library.quantization
    model = transformers.AutoModelForCausalLM.from_pretrained(wide)
    config = schemes.QuantizationConfig(
        config_groups={"group_0": schemes.preset_name_to_scheme(scheme, ["Linear"])},
        kv_cache_scheme=schemes.QuantizationArgs(num_bits=8, type="float"),
        ignore=["lm_head"],
    )
    schemes.apply_quantization_config(model, config)
    kind = {"FP8": "tensor", "FP8_DYNAMIC": "row", "FP8_BLOCK": "block"}[scheme]
    for name, parameter in model.named_parameters():
        if name.endswith("weight_scale"):
            weight = model.get_parameter(name.removesuffix("_scale"))
            parameter.data.copy_(quantize(weight.data.float(), kind)[1])
        elif name.endswith("_scale"):
            parameter.data.fill_(0.031)
        elif name.endswith("zero_point"):
            parameter.data.zero_()
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
