"""Small model folders in each packed format, and twins that hold the same weights in FP32."""

import functools
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from checkpoints import edit_json, write_json
from fp8_checkpoints import quantize
from safetensors.torch import load_file, save_file

Packed = tuple[dict[str, torch.Tensor], torch.Tensor]
"""A matrix's tensors by their names within its module, and the weights that they stand for."""
Packer = Callable[[torch.Tensor, str], Packed]
"""Takes a matrix and its module's path."""

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
SPARED = "model.layers.1.mlp.down_proj"


class Integers(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    zero_points: torch.Tensor
    group_of: torch.Tensor

    def weights(self) -> torch.Tensor:
        centred = self.codes - self.zero_points[:, self.group_of]
        return centred * self.scales.float()[:, self.group_of]


def round_to_integers(
    weight: torch.Tensor,
    path: str,
    bits: int = 4,
    group: int = 64,
    symmetric: bool = True,
    reordered: bool = False,
) -> Integers:
    """Scales and zero points vary more than the weights call for, so a mix-up would show."""
    rows, columns = weight.shape
    group_of = torch.arange(columns) // (group if group > 0 else columns)
    if reordered:  # Matrices that have the same input get the same order.
        seed = sum(re.sub(r"(q|k|v|gate|up)_proj$|in_proj_\w+$", "", path).encode())
        group_of = group_of[torch.randperm(columns, generator=torch.Generator().manual_seed(seed))]
    generator = torch.Generator().manual_seed(sum(path.encode()))
    shape, middle = (rows, int(group_of.max()) + 1), 2 ** (bits - 1)
    peaks = torch.full(shape, 0.01).scatter_reduce(
        1, group_of.expand(rows, -1), weight.abs(), "amax"
    )
    scales = (peaks / middle * (1 + torch.rand(shape, generator=generator))).half()
    zero_points = torch.randint(2 * middle, shape, generator=generator)
    if symmetric:
        zero_points.fill_(middle)
    codes = (weight / scales[:, group_of]).round() + zero_points[:, group_of]
    return Integers(codes.clamp(0, 2 * middle - 1).long(), scales, zero_points, group_of)


def words(codes: torch.Tensor, bits: int, order: list[int] | None = None) -> torch.Tensor:
    """Packs the last axis. The result still has 64 bits."""
    count = 32 // bits
    runs = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    return (runs[..., order or list(range(count))] << bits * torch.arange(count)).sum(-1)


def awq(weight: torch.Tensor, path: str, group: int = 64) -> Packed:
    rounded = round_to_integers(weight, path, group=group, symmetric=False)
    tensors = {
        "qweight": words(rounded.codes.T, 4, AWQ_ORDER).int(),
        "qzeros": words(rounded.zero_points.T, 4, AWQ_ORDER).int(),
        "scales": rounded.scales.T,
    }
    return tensors, rounded.weights()


def gptq(weight: torch.Tensor, path: str, bits: int = 4, less: int = 1, **options) -> Packed:
    rounded = round_to_integers(weight, path, bits, **options)
    zero_points = rounded.zero_points.T
    tensors = {
        "qweight": words(rounded.codes, bits).int().T,
        "qzeros": (words(zero_points, bits) - less * words(zero_points * 0 + 1, bits)).int(),
        "scales": rounded.scales.T,
        "g_idx": rounded.group_of.int(),
    }
    return tensors, rounded.weights()


def compressed(weight: torch.Tensor, path: str) -> Packed:
    """With `actorder: group`, which the library itself no longer writes."""
    rounded = round_to_integers(weight, path, symmetric=False, reordered=True)
    tensors = {
        "weight_packed": words(rounded.codes, 4).int(),
        "weight_scale": rounded.scales,
        "weight_zero_point": words(rounded.zero_points.T, 4).int().T,
        "weight_g_idx": rounded.group_of.int(),
    }
    return tensors, rounded.weights()


def _round_to_fp4(groups: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Bytes of two codes, and the weights that they stand for."""
    magnitudes = torch.bucketize(groups.abs() / scales[..., None], (E2M1[1:] + E2M1[:-1]) / 2)
    codes = (magnitudes + 8 * (groups < 0)).byte()
    weights = E2M1[magnitudes] * groups.sign() * scales[..., None]
    return codes[..., ::2] | codes[..., 1::2] << 4, weights.flatten(-2)


def nvfp4(weight: torch.Tensor, _: str) -> Packed:
    groups, factor = weight.unflatten(-1, (-1, 16)), weight.abs().max() / 6 / 448
    scales = (groups.abs().amax(-1) / 6 / factor).clamp(1, 448).to(torch.float8_e4m3fn)
    codes, weights = _round_to_fp4(groups, scales.float() * factor)
    tensors = {"weight": codes.flatten(-2), "weight_scale": scales, "weight_scale_2": factor}
    return tensors | {"input_scale": torch.tensor(0.01)}, weights


def mxfp4(weight: torch.Tensor) -> Packed:
    groups = weight.unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1).clamp(min=1e-9) / 6).log2().ceil()
    codes, weights = _round_to_fp4(groups, exponents.exp2())
    return {"blocks": codes, "scales": (exponents + 127).byte()}, weights


def fp8(weight: torch.Tensor, _: str) -> Packed:
    codes, scale = quantize(weight, "tensor")
    tensors = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.031)}
    return tensors, codes.float() * scale


class Format(NamedTuple):
    config: dict
    packers: dict[str, Packer | None]
    """By a pattern of modules' paths. The first that matches holds, and None leaves one wide."""
    kinds: str
    """What start-up says of a dense model's weights."""


def _gptq(config: dict, **options) -> Format:
    config = {"quant_method": "gptq", "bits": 4, "group_size": 64} | config
    packer = functools.partial(gptq, bits=config["bits"], group=config["group_size"], **options)
    return Format(config, {"proj$": packer}, f"int{config['bits']}")


_ACTORDER = {"num_bits": 4, "type": "int", "symmetric": False, "actorder": "group"}
_MIXED = {
    f"model.layers.{layer}.{module}": {"quant_algo": algorithm}
    for layer in range(2)
    for module, algorithm in (("self_attn", "FP8"), ("mlp", "W4A16_NVFP4"))
}
# 384 channels make one and a half groups of 128 for each of two ranks.
FORMATS = {
    "awq": Format(
        {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
        | {"zero_point": True, "modules_to_not_convert": [SPARED]},
        {SPARED: None, "proj$": functools.partial(awq, group=128)},
        "bfloat16 and int4",
    ),
    "gptq": _gptq({"sym": True, "desc_act": False}),
    "gptq-desc-act": _gptq({"sym": False, "desc_act": True}, symmetric=False, reordered=True),
    "gptq-v2-8-bit-rows": _gptq(
        {"bits": 8, "group_size": -1, "sym": False, "checkpoint_format": "gptq_v2"},
        symmetric=False,
        less=0,
    ),
    "gptq-mixed": Format(
        {"quant_method": "gptq", "bits": 4, "group_size": 64, "lm_head": True}
        | {"dynamic": {r"-:.*1\.self_attn": {}, r"+:.*down_proj": {"bits": 8, "group_size": 32}}},
        {r"1\.self_attn": None, "down_proj": functools.partial(gptq, bits=8, group=32)}
        | {"proj$|lm_head": gptq},
        "bfloat16 and int4 and int8",
    ),
    "compressed-actorder": Format(
        {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
        | {
            "config_groups": {
                "a": {"targets": ["Linear"], "weights": _ACTORDER | {"group_size": 64}}
            }
        },
        {"proj$": compressed},
        "int4",
    ),
    "nvfp4": Format(
        {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head", "*0.self_attn*"]},
        {r"0\.self_attn": None, "proj$": nvfp4},
        "bfloat16 and nvfp4",
    ),
    "nvfp4-mixed": Format(
        {"quant_algo": "MIXED_PRECISION"}
        | {"quantized_layers": _MIXED | {"lm_head": {"quant_algo": "NVFP4", "group_size": 16}}},
        {"self_attn.*proj$": fp8, "proj$|lm_head": nvfp4},
        "nvfp4 and widened fp8",
    ),
}


def twin_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}-twin")


def save_narrow_model(wide: Path, folder: Path, form: Format) -> None:
    """The experts of `wide` are stacked. They stay so in the twin, and are packed one by one."""
    tensors = load_file(wide / "model.safetensors")
    twin = {name: tensor.float() for name, tensor in tensors.items()}

    def pack(path: str, weight: torch.Tensor) -> None:
        packer = next((form.packers[key] for key in form.packers if re.search(key, path)), None)
        if packer:
            parts, weights = packer(weight, path)
            weight.copy_(weights)
            tensors.pop(f"{path}.weight", None)
            tensors.update({f"{path}.{name}": part.contiguous() for name, part in parts.items()})

    for name, weight in twin.items():
        if name.endswith(".weight"):
            pack(name.removesuffix(".weight"), weight)
        elif found := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj", name):
            del tensors[name]
            parts = found[2].split("_")
            for expert, whole in enumerate(weight):
                for part, rows in zip(parts, whole.chunk(len(parts)), strict=True):
                    pack(f"{found[1]}.{expert}.{part}_proj", rows)
    _save_both(wide, folder, tensors, twin)
    if "quant_method" in form.config:
        edit_json(folder / "config.json", quantization_config=form.config)
    else:
        write_json(folder / "hf_quant_config.json", {"quantization": form.config})


def save_mxfp4_model(wide: Path, folder: Path) -> None:
    """A gpt-oss as it is published. transformers' own reader of MXFP4 makes the twin."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = load_file(wide / "model.safetensors")
    twin = {name: tensor.float() for name, tensor in tensors.items()}
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        parts, _ = mxfp4(tensors.pop(name).float().mT.contiguous())
        tensors |= {f"{name}_{part}": tensor for part, tensor in parts.items()}
        twin[name] = convert_moe_packed_tensors(**parts, dtype=torch.float32)
    _save_both(wide, folder, tensors, twin)
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": spared}
    edit_json(folder / "config.json", quantization_config=config)


def _save_both(wide: Path, folder: Path, tensors: dict, twin: dict) -> None:
    for place, content in ((folder, tensors), (twin_of(folder), twin)):
        shutil.copytree(wide, place)
        save_file(content, place / "model.safetensors")
