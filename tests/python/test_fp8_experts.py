"""Experts in each FP8 format, under the bound of test_fp8_accuracy, and in both layouts."""

import shutil

import pytest
from families import CASES, save_family
from fp8_checkpoints import FORMATS, SHAPE, edit_tensors, save_fp8_model, unstack_experts
from running import one_line_error
from test_fp8_accuracy import bound_on, worst_ratio
from test_fp8_loading import answer, load_fp8

from octavo import _core

# Two ranks get whole blocks of scales.
SIZES = SHAPE | {"head_dim": 128, "intermediate_size": 256, "moe_intermediate_size": 256}
# The oracle mixes keys as they lie, which is not as Octavo orders those of GLM's partial RoPE.
CACHES = {"qwen3-moe": "fp8", "glm-4.5": "auto"}


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """A folder with stacked experts."""
    root = tmp_path_factory.mktemp("experts")

    def make(family, form=None):
        wide, folder = root / family, root / f"{family}-{form}"
        if not wide.exists():
            config = CASES[family].config | SIZES | {"mlp_only_layers": []}
            save_family(CASES[family]._replace(config=config), wide, as_published=False)
        if form and not folder.exists():
            save_fp8_model(wide, folder, FORMATS[form])
        return folder if form else wide

    return make


@pytest.fixture
def unstacked(make, tmp_path):
    def unstacked(form):
        folder = shutil.copytree(make("qwen3-moe", form), tmp_path / form)
        edit_tensors(folder, unstack_experts)
        return folder

    return unstacked


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("family", CACHES)
def test_each_format(make, family, form, machine):
    ratio = worst_ratio(make(family, form), machine, FORMATS[form].rounding, CACHES[family])
    assert ratio <= bound_on(machine)


@pytest.mark.parametrize("family", CACHES)
def test_quantising_while_loading(make, family, machine):
    ratio = worst_ratio(make(family), machine, "per_row", CACHES[family], quantize=True)
    assert ratio <= bound_on(machine)


@pytest.mark.parametrize("form", ["block", "autofp8"])
def test_two_ranks(make, form, machine, monkeypatch):
    """In these formats, ranks round their activations as one rank does."""
    if _core.cuda_device_count() < 2:
        monkeypatch.setenv("OCTAVO_RANKS_SHARE_GPU", "1")
    ratio = worst_ratio(make("glm-4.5", form), machine, FORMATS[form].rounding, "auto", ranks=2)
    assert ratio <= bound_on(machine)


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_stream_among_many_experts(tmp_path, ranks, machine, monkeypatch):
    """Hopper forecasts a lone token's experts, and runs them in one kernel."""
    if _core.cuda_device_count() < 2:
        monkeypatch.setenv("OCTAVO_RANKS_SHARE_GPU", "1")
    config = CASES["qwen3-moe"].config | SIZES | {"mlp_only_layers": [], "num_experts": 18}
    save_family(CASES["qwen3-moe"]._replace(config=config), tmp_path / "wide", as_published=False)
    save_fp8_model(tmp_path / "wide", tmp_path / "block", FORMATS["block"])
    ratio = worst_ratio(tmp_path / "block", machine, "per_group", "auto", ranks=ranks, streams=1)
    assert ratio <= bound_on(machine)


@pytest.mark.parametrize("form", FORMATS)
def test_a_tensor_for_each_expert_gives_the_same_bits(make, unstacked, form, device):
    assert answer(unstacked(form), device=device) == answer(make("qwen3-moe", form), device=device)


def test_the_bound_notices_one_experts_wrong_scale(make, unstacked):
    folder = unstacked("block")
    name = "model.layers.0.mlp.experts.5.up_proj.weight_scale_inv"
    edit_tensors(folder, lambda tensors: tensors[name].mul_(2))
    right = make("qwen3-moe", "block")
    assert worst_ratio(folder, "cpu", "per_group", "auto", oracle_folder=right) > 2


@pytest.mark.parametrize("tensor", ["7.down_proj.weight", "3.up_proj.weight_scale_inv"])
def test_one_experts_missing_tensor_is_named(unstacked, tensor):
    folder, name = unstacked("block"), f"model.layers.1.mlp.experts.{tensor}"
    edit_tensors(folder, lambda tensors: tensors.pop(name))
    with one_line_error(ValueError, name):
        load_fp8(folder)
