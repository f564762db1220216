"""Families that lay their matrices out in ways of their own, in each kind of weight format.

The rule is test_narrow_accuracy's: transformers runs the dequantised weights. -s shows the ratios.
"""

import functools
from pathlib import Path

import pytest
import torch
from families import CASES, save_family
from fp8_checkpoints import FORMATS as FP8_FORMATS
from fp8_checkpoints import quantize, spread_over
from narrow_checkpoints import FORMATS as NARROW_FORMATS
from narrow_checkpoints import Format, Packed, save_narrow_model
from running import ids
from test_fp8_accuracy import bound_on
from test_narrow_accuracy import start, worst_ratio

from octavo import SamplingParams

# Two ranks get whole blocks of scales.
_SIZES = {"head_dim": 128, "moe_intermediate_size": 256}
_DELTA = {"linear_num_key_heads": 2, "linear_key_head_dim": 128, "linear_value_head_dim": 64}
FAMILIES = {
    "gemma-4-moe": _SIZES | {"global_head_dim": 256},
    "gemma-4-small": _SIZES | {"global_head_dim": 256, "hidden_size_per_layer_input": 128},
    "qwen3.5-moe": _SIZES | _DELTA | {"head_dim": 256},
    "qwen3-next": _SIZES | _DELTA,
}
_MATRICES = "(proj|in_proj_(qkvz?|z)|per_layer_input_gate|projection)$"


def _fp8(kind: str, name: str) -> Format:
    def pack(weight: torch.Tensor, _: str) -> Packed:
        codes, scales = quantize(weight, kind)
        parts = {"weight": codes, "weight_scale" + "_inv" * (kind == "block"): scales}
        return parts, codes.float() * spread_over(scales, weight.shape)

    return Format(FP8_FORMATS[name].config, {"proj$": pack}, "widened fp8")


FORMATS = {
    "fp8-blocks": _fp8("block", "block"),
    "fp8-rows": _fp8("row", "compressed"),
    **{name: NARROW_FORMATS[name] for name in ("awq", "gptq-desc-act", "nvfp4-mixed")},
}


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")

    @functools.cache
    def make(family: str, name: str | None = None) -> Path:
        folder = root / f"{family}-{name}"
        if name is None:
            case = CASES[family]._replace(config=CASES[family].config | FAMILIES[family])
            save_family(case, folder, as_published=False)
        else:
            usual = FORMATS[name].packers.items()
            packers = {"router|visual": None} | {
                key.replace("proj$", _MATRICES): to for key, to in usual
            }
            save_narrow_model(make(family), folder, FORMATS[name]._replace(packers=packers))
        return folder

    return make


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_format(make, family, name, ranks):
    folder = make(family, name)
    assert worst_ratio(folder, start(folder, tensor_parallel_size=ranks)) <= bound_on("cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_format_on_a_gpu(make, family, name, monkeypatch):
    """With Ampere's GEMMs, which round no activations, as the oracle does not."""
    monkeypatch.setenv("OCTAVO_CUDA_FP8", "ampere")
    folder = make(family, name)
    assert worst_ratio(folder, start(folder, "ampere")) <= bound_on("ampere")


@pytest.mark.parametrize("name", [None, "fp8-blocks", "awq"])
@pytest.mark.parametrize("family", FAMILIES)
def test_random_weights_take_the_room_of_real_ones_and_generate(make, family, name):
    real, dummy = (
        start(make(family, name), tensor_parallel_size=2, load_format=load_format)
        for load_format in ("auto", "dummy")
    )
    sizes = [llm._model.engine.info().weight_bytes for llm in (real, dummy)]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.1)
    params = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=0)
    (output,) = dummy.generate(ids(list(range(20))), params, use_tqdm=False)
    assert -60 < output.outputs[0].cumulative_logprob < 0
