"""Which FP8 format a checkpoint is in. Its tensors say the rest: what is FP8, with what scales."""

from dataclasses import dataclass
from typing import Literal

from octavo._checkpoint.fields import Fields
from octavo._core.spec import Rounding

WAY_OUT = 'use an FP8 checkpoint, or the 16-bit one with quantization="fp8"'
_BLOCK = [128, 128]


@dataclass(frozen=True)
class Quantization:
    method: Literal["fp8", "fbgemm_fp8", "compressed-tensors", "modelopt"]
    """As the `quantization` option spells it."""
    rounding: Rounding
    """Of the activations that meet the weights."""


def read_quantization(config: Fields, modelopt_file: Fields) -> Quantization | None:
    """None if the weights are not quantised. The checkpoint may have KV scales even so."""
    key = "quantization_config" if config.get("quantization_config") else "compression_config"
    scheme = config.nested(key)
    if modelopt_file.values and not scheme.has("quant_method"):
        return _modelopt(modelopt_file.nested("quantization"))
    if not scheme.values:
        return None
    # Early releases of ModelOpt wrote quant_library.
    match scheme.text("quant_method", scheme.get("quant_library")).lower().replace("_", "-"):
        case "fp8":
            return _fp8(scheme)
        case "fbgemm-fp8":
            return Quantization("fbgemm_fp8", Rounding.per_row)
        case "compressed-tensors":
            return _compressed_tensors(scheme)
        case "modelopt":
            return _modelopt(
                scheme.nested("quantization") if scheme.has("quantization") else scheme
            )
    scheme.refuse("quant_method", WAY_OUT)


def _fp8(scheme: Fields) -> Quantization:
    """AutoFP8's format, and the one with blocks."""
    if scheme.text("fmt", "e4m3") != "e4m3":
        scheme.refuse("fmt", "FP8 weights must be e4m3")
    if scheme.get("weight_block_size", _BLOCK) != _BLOCK:
        scheme.refuse("weight_block_size", f"blocks must be {_BLOCK}")
    match scheme.text("activation_scheme", "dynamic"):
        case "static":
            return Quantization("fp8", Rounding.fixed)
        case "dynamic":
            return Quantization(
                "fp8", Rounding.per_group if scheme.has("weight_block_size") else Rounding.per_row
            )
    scheme.refuse("activation_scheme", "it must be static or dynamic")


def _compressed_tensors(scheme: Fields) -> Quantization | None:
    if scheme.nested("sparsity_config").text("format", "dense") != "dense":
        scheme.nested("sparsity_config").refuse("format", "use a dense checkpoint")
    if scheme.has("quantization_config"):  # As some releases of transformers saved it.
        return _compressed_tensors(scheme.nested("quantization_config"))
    if scheme.get("transform_config"):
        scheme.refuse("transform_config", "use a checkpoint without rotations")
    if scheme.has("kv_cache_scheme"):
        _require_e4m3(scheme.nested("kv_cache_scheme"))

    listed = scheme.nested("config_groups")
    groups = [group for name in listed.values if (group := listed.nested(name)).has("weights")]
    for weights in (group.nested("weights") for group in groups):
        _require_e4m3(weights)
        if weights.text("strategy", "tensor") not in ("tensor", "channel", "block"):
            weights.refuse("strategy", "weights are scaled by tensor, channel or block")
        if weights.get("block_structure", _BLOCK) not in (_BLOCK, "128x128"):
            weights.refuse("block_structure", f"blocks must be {_BLOCK}")
    roundings = {_rounding(group.nested("input_activations")) for group in groups}
    if len(roundings) > 1:
        scheme.fail("config_groups with unlike input_activations are not supported; " + WAY_OUT)
    return Quantization("compressed-tensors", roundings.pop()) if roundings else None


def _rounding(inputs: Fields) -> Rounding:
    if not inputs.values:
        return Rounding.none
    _require_e4m3(inputs)
    match inputs.flag("dynamic"), inputs.text("strategy", "tensor"):
        case False, "tensor":
            return Rounding.fixed
        case True, "tensor" | "token":  # One scale for a whole step would tie requests together.
            return Rounding.per_row
        case True, "group" if inputs.get("group_size") == _BLOCK[1]:
            return Rounding.per_group
    inputs.refuse("strategy", "use a static scale, or a dynamic one a token or 128 channels")


def _require_e4m3(numbers: Fields) -> None:
    kind, bits = numbers.text("type", "int"), numbers.integer("num_bits", 8)
    if (kind, bits) != ("float", 8):
        numbers.fail(f"{bits}-bit {kind} quantisation is not supported; {WAY_OUT}")
    if not numbers.flag("symmetric", True):
        numbers.refuse("symmetric", "Octavo has no zero points")


def _modelopt(scheme: Fields) -> Quantization | None:
    for key in ("kv_cache_quant_algo", "kv_cache_scheme"):
        if isinstance(scheme.get(key), dict):
            _require_e4m3(scheme.nested(key))
        elif scheme.text(key, "FP8").upper() != "FP8":
            scheme.refuse(key, WAY_OUT)
    match scheme.text("quant_algo", "").upper():
        case "":
            return None
        case "FP8":
            return Quantization("modelopt", Rounding.fixed)
        case "FP8_PER_CHANNEL_PER_TOKEN":
            return Quantization("modelopt", Rounding.per_row)
    scheme.refuse("quant_algo", WAY_OUT)
