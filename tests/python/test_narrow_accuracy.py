"""Packed checkpoints against transformers on the dequantised weights, by test_fp8_accuracy's rule.

Run with -s to see the ratios.
"""

import copy
import functools
import math
import statistics

import pytest
import torch
from families import CASES, save_family
from fp8_checkpoints import SHAPE, edit_tensors
from fp8_oracle import Oracle, rounded
from library_checkpoints import pack_with_library, scheme
from narrow_checkpoints import FORMATS, save_mxfp4_model, save_narrow_model, twin_of
from passage import passage_for
from running import ids, load
from safetensors.torch import load_file
from test_accuracy import random_prompts, reference_logprobs, reference_model
from test_families import answers
from test_fp8_accuracy import bound_on, device_of, ratio_to_yardstick

from octavo import SamplingParams, _core

# Two ranks cut a group of each expert's down projection in every format.
EXPERTS = SHAPE | {"moe_intermediate_size": 144, "mlp_only_layers": []}
WITH_EXPERTS = ["awq", "gptq-desc-act", "compressed-actorder", "nvfp4-mixed"]
LIBRARY = {
    "W4A16": ([scheme("W4A16")], "int4"),
    "W4A16_ASYM": ([scheme("W4A16_ASYM", group_size=32)], "int4"),
    "W8A16": ([scheme("W8A16")], "int8"),
    "NVFP4": ([scheme("NVFP4")], "nvfp4"),
    "MXFP4A16": ([scheme("MXFP4A16")], "mxfp4"),
    "mixed": (
        [scheme("W4A16"), scheme("W8A16", "re:.*self_attn.*proj"), scheme("NVFP4A16", "lm_head")],
        "int4 and int8 and nvfp4",
    ),
}


@pytest.fixture(scope="module")
def make(wide, tmp_path_factory):
    root = tmp_path_factory.mktemp("narrow")
    changes = {
        "qwen3-moe": EXPERTS,
        "gpt-oss": {"intermediate_size": 96},
        "mixtral": {},
        "glm-4": {},
        "phi-3-long": {},
    }

    @functools.cache
    def base(family):
        case = CASES[family]._replace(config=CASES[family].config | changes[family])
        save_family(case, root / family, as_published=False)
        return root / family

    def make(form, family=None):
        folder = root / f"{form}-{family or 'llama'}"
        if folder.exists():
            return folder
        if form == "mxfp4":
            save_mxfp4_model(base(family), folder)
        else:
            save_narrow_model(base(family) if family else wide, folder, FORMATS[form])
        return folder

    return make


@pytest.fixture(autouse=True)
def share_a_lone_gpu(monkeypatch):
    if _core.cuda_device_count() < 2:
        monkeypatch.setenv("OCTAVO_RANKS_SHARE_GPU", "1")


def start(folder, machine="cpu", **options):
    options |= {"device": device_of(machine), "max_num_batched_tokens": 61}
    return load(folder, skip_tokenizer_init=True, **options)


def worst_ratio(folder, llm, twin=None):
    def oracle(dtype):
        return lambda tokens: reference_logprobs(twin or twin_of(folder), dtype, tuple(tokens))

    if "fp8" in llm._model.engine.weight_kinds().split(" and "):
        oracle = functools.partial(oracle_with_fp8_inputs, folder)
    return ratio_to_yardstick(folder.name, llm, oracle(torch.float32), oracle(torch.bfloat16))


def oracle_with_fp8_inputs(folder, dtype):
    """Where a GPU multiplies a mixed checkpoint's FP8 layers in FP8, it rounds their inputs."""
    model = copy.deepcopy(reference_model(twin_of(folder), dtype))
    stored = load_file(folder / "model.safetensors")
    for name, module in model.named_modules():
        if f"{name}.weight" in stored and stored[f"{name}.weight"].dtype == torch.float8_e4m3fn:
            scale = stored[f"{name}.input_scale"]
            module.register_forward_pre_hook(lambda _, x, by=scale: rounded(x[0], "fixed", by))

    @torch.inference_mode()
    def logprobs(tokens):
        return model(torch.tensor([tokens]), use_cache=False).logits[0].float().log_softmax(-1)

    return logprobs


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("form", FORMATS)
def test_each_format(make, form, ranks, machine):
    llm = start(make(form), machine, tensor_parallel_size=ranks)
    kinds = FORMATS[form].kinds
    if machine in ("ada", "hopper"):
        kinds = kinds.replace("nvfp4 and widened fp8", "fp8 and nvfp4")
    assert llm._model.engine.weight_kinds() == kinds
    assert worst_ratio(make(form), llm) <= bound_on(machine)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("form", "family"), [*((form, "qwen3-moe") for form in WITH_EXPERTS), ("mxfp4", "gpt-oss")]
)
def test_experts(make, form, family, ranks, machine):
    folder = make(form, family)
    assert worst_ratio(folder, start(folder, machine, tensor_parallel_size=ranks)) <= bound_on(
        machine
    )


def test_mixtrals_experts_may_have_the_names_of_other_families(make):
    folder = make("gptq", "mixtral")
    assert worst_ratio(folder, start(folder)) <= bound_on("cpu")


@pytest.mark.parametrize("family", ["glm-4", "phi-3-long"])
@pytest.mark.parametrize("form", ["awq", "gptq-desc-act"])
def test_rows_that_are_reordered_or_share_a_tensor(make, form, family, machine):
    folder = make(form, family)
    llm = start(folder, machine, tensor_parallel_size=2, max_model_len=256)
    assert worst_ratio(folder, llm) <= bound_on(machine)


@pytest.mark.parametrize("name", LIBRARY)
def test_checkpoints_that_compressed_tensors_wrote(wide, tmp_path, name, machine):
    (schemes, kinds), folder = LIBRARY[name], tmp_path / name
    spared = () if name == "mixed" else ("lm_head",)
    pack_with_library(wide, folder, schemes, spared).save_pretrained(twin_of(folder))
    for ranks in (1, 2):
        llm = start(folder, machine, tensor_parallel_size=ranks)
        assert llm._model.engine.weight_kinds() == kinds
        assert worst_ratio(folder, llm) <= bound_on(machine)


@pytest.mark.parametrize("form", ["gptq-desc-act", "nvfp4-mixed"])
def test_an_fp8_cache(make, form):
    twin, llm = twin_of(make(form)), start(make(form), kv_cache_dtype="fp8")
    exact, narrow = (Oracle(twin, each, "none", "fp8") for each in (torch.float32, torch.bfloat16))
    assert ratio_to_yardstick(form, llm, exact.logprobs, narrow.logprobs) <= bound_on("cpu")


@pytest.mark.parametrize(
    ("form", "tensor", "spoil"),
    [
        ("awq", "qzeros", lambda zeros: zeros[0].copy_(zeros[1])),
        ("gptq-desc-act", "g_idx", lambda groups: groups.copy_(groups.sort().values)),
        ("nvfp4", "weight_scale_2", lambda factor: factor.mul_(1.2)),
    ],
)
def test_the_bound_notices_one_wrong_tensor(make, wide, tmp_path, form, tensor, spoil):
    folder = tmp_path / form
    save_narrow_model(wide, folder, FORMATS[form])
    edit_tensors(folder, lambda tensors: spoil(tensors[f"model.layers.0.mlp.down_proj.{tensor}"]))
    assert worst_ratio(folder, start(folder), twin_of(make(form))) > 2


@pytest.mark.parametrize(
    ("form", "family"),
    [("gptq-mixed", None), ("gptq-desc-act", "qwen3-moe"), ("mxfp4", "gpt-oss")],
)
def test_bits_do_not_depend_on_the_batch(make, form, family):
    folder, prompts = make(form, family), random_prompts()[1:]
    options = {"skip_tokenizer_init": True, "max_model_len": 256}
    alone = answers(folder, prompts, max_num_seqs=1, **options)
    assert answers(folder, prompts, max_num_batched_tokens=7, **options) == alone


@torch.no_grad()
def test_the_perplexity_of_real_weights_in_int4(real_weights, tmp_path, device):
    reference = pack_with_library(real_weights, tmp_path, [scheme("W4A16", group_size=64)])
    tokens = passage_for(real_weights)
    expected = reference(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss.exp().item()
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    (output,) = start(tmp_path, device).generate(ids(tokens), params, use_tqdm=False)
    scored = zip(tokens[1:], output.prompt_logprobs[1:], strict=True)
    found = math.exp(-statistics.fmean(entries[token].logprob for token, entries in scored))
    print(f"\nperplexity of {len(tokens)} tokens: {found:.4f}, and {expected:.4f} in transformers")
    assert found == pytest.approx(expected, rel=0.01)
