"""Small model folders in each FP8 format, made from one random 16-bit model."""

import json
import re
import shutil
from typing import NamedTuple

import torch
from checkpoints import edit_json, write_json
from safetensors.torch import load_file, save_file

# Every matrix has several blocks.
SHAPE = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "head_dim": 64}
KV_HEADS = 2
IGNORED = "model.layers.1.mlp.down_proj"


class Format(NamedTuple):
    config: dict | None
    scales: str
    """One a tensor, row or block."""
    rounding: str
    kv_name: str = ""
    kv_shape: tuple = ()
    scale_dtype: torch.dtype = torch.float32


def _compressed(weights, inputs):
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {"targets": ["Linear"], "weights": fp8 | weights}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "ignore": ["lm_head", r"re:.*1\.mlp\.down_proj"],
        "config_groups": {"group_0": group | {"input_activations": inputs and fp8 | inputs}},
        "kv_cache_scheme": fp8,
    }


_AUTO = {"quant_method": "fp8", "ignored_layers": ["lm_head", IGNORED]}
_DYNAMIC = _AUTO | {"activation_scheme": "dynamic"}
_MODELOPT = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": [IGNORED]}
FORMATS = {
    "autofp8": Format(_AUTO | {"activation_scheme": "static"}, "tensor", "fixed", "{}_scale"),
    "autofp8-dynamic": Format(_DYNAMIC, "tensor", "per_row", "kv_scale", (1,), torch.float16),
    "block": Format(
        _DYNAMIC | {"fmt": "e4m3", "weight_block_size": [128, 128]},
        "block",
        "per_group",
        scale_dtype=torch.bfloat16,
    ),
    "compressed": Format(
        _compressed({"strategy": "channel"}, {"strategy": "token", "dynamic": True}),
        *("row", "per_row", "{}_scale", (KV_HEADS, 1, 1), torch.bfloat16),
    ),
    "compressed-weights-only": Format(
        _compressed({"strategy": "channel"}, None), "row", "none", "{}_scale", (1,)
    ),
    "modelopt": Format(None, "tensor", "fixed", "{0}_proj.{0}_scale"),
}


def save_fp8_model(wide_folder, folder, form):
    shutil.copytree(wide_folder, folder)
    tensors = load_file(folder / "model.safetensors")
    matrices = [name.removesuffix(".weight") for name in tensors if name.endswith("proj.weight")]
    for name in set(matrices) - {IGNORED}:
        codes, scales = quantize(tensors[f"{name}.weight"].float(), form.scales, form.scale_dtype)
        tensors[f"{name}.weight"] = codes
        tensors[f"{name}.weight_scale" + "_inv" * (form.scales == "block")] = scales
        if form.rounding == "fixed":  # That of o_proj clips a little.
            tensors[f"{name}.input_scale"] = torch.tensor(0.0043 if "o_proj" in name else 0.031)
    for name in [name for name in tensors if ".experts." in name]:
        _quantize_stack(tensors, name, form)
    for layer in range(SHAPE["num_hidden_layers"]) if form.kv_name else ():
        for half, scale in (("k", 0.047), ("v", 0.019)):
            by_head = 1.7 ** torch.arange(torch.Size(form.kv_shape).numel()).reshape(form.kv_shape)
            name = f"model.layers.{layer}.self_attn.{form.kv_name.format(half)}"
            tensors[name] = (scale * 1.4**layer * by_head).to(form.scale_dtype)
    save_file(tensors, folder / "model.safetensors")
    if form.config:
        edit_json(folder / "config.json", quantization_config=form.config)
    else:
        write_json(folder / "hf_quant_config.json", {"quantization": _MODELOPT})


def _quantize_stack(tensors, name, form):
    """Each expert's gate, up and down get scales of their own, as they would if stored apart."""
    experts = len(tensors[name])
    matrices = tensors[name].float().flatten(0, 1).chunk(experts * (1 + ("gate_up" in name)))
    codes, scales = zip(
        *(quantize(m, form.scales, form.scale_dtype) for m in matrices), strict=True
    )
    tensors[name] = torch.cat(codes).unflatten(0, (experts, -1))
    scales = torch.cat(torch.atleast_2d(scales)).unflatten(0, (experts, -1))
    tensors[f"{name}_scale" + "_inv" * (form.scales == "block")] = scales
    if form.rounding == "fixed":  # Any but the largest would clip.
        tensors[f"{name}_activation_scale"] = 0.031 / 4 ** (torch.arange(experts) - 3).abs()


def unstack_experts(tensors):
    """To a module for each expert's gate, up and down."""
    for name in [name for name in tensors if ".experts." in name]:
        root, kind, suffix = re.fullmatch(r"(.*)\.(gate_up|down)_proj(.*)", name).groups()
        parts, is_input = kind.split("_"), suffix == "_activation_scale"
        for expert, whole in enumerate(tensors.pop(name)):
            pieces = [whole] * len(parts) if is_input else whole.chunk(len(parts))
            for part, piece in zip(parts, pieces, strict=True):
                leaf = "input_scale" if is_input else f"weight{suffix}"
                tensors[f"{root}.{expert}.{part}_proj.{leaf}"] = piece.clone()


def quantize(weight, kind, scale_dtype=torch.float32):
    """Codes and scales. The scales differ by more than their peaks do, so a mix-up would show."""
    peaks = {
        "tensor": weight.abs().amax(),
        "row": weight.abs().amax(1, keepdim=True),
        "block": torch.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0],
    }[kind].clamp(min=0.01)
    generator = torch.Generator().manual_seed(int(weight.abs().sum()))
    spread = 1 + 3 * torch.rand(peaks.shape, generator=generator)
    scales = (peaks * spread / 448).to(scale_dtype)
    return (weight / spread_over(scales, weight.shape)).to(torch.float8_e4m3fn), scales


def spread_over(scales, shape):
    """A scale for each element."""
    if len(shape) == 3:
        if scales.shape[2] == 1:  # One for each expert, half of its rows, or row.
            return scales.float().repeat_interleave(shape[1] // scales.shape[1], 1)
        return torch.stack([spread_over(each, shape[1:]) for each in scales])
    if scales.numel() == 1 or scales.shape[0] == shape[0]:
        return scales.float()
    return (
        scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]
    )


def edit_tensors(folder, edit):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_quantization(folder, **changes):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=config | changes)
