"""Packed folders that the compressed-tensors library writes, and twins that it unpacks."""

from pathlib import Path

import torch
import transformers
from compressed_tensors import ModelCompressor, quantization
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


def scheme(preset: str, *targets: str, **weights: object) -> quantization.QuantizationScheme:
    made = quantization.preset_name_to_scheme(preset, list(targets or ["Linear"]))
    made.weights = made.weights.model_copy(update=weights)
    return made


@torch.no_grad()
def pack_with_library(
    wide: Path | str,
    folder: Path,
    schemes: list[quantization.QuantizationScheme],
    ignore: tuple[str, ...] = ("lm_head",),
) -> transformers.PreTrainedModel:
    """Returns the model with the weights that the library reads back, in FP32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(wide, dtype=torch.float32)
    groups = {f"group_{index}": each for index, each in enumerate(schemes)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore))
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _choose_scales(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, state_dict=_in_16_bits(model.state_dict()))
    compressor.update_config(folder)
    compressor.decompress_model(model)
    plain = transformers.AutoModelForCausalLM.from_pretrained(wide, dtype=torch.float32)
    plain.load_state_dict({name: model.state_dict()[name] for name in plain.state_dict()})
    return plain


def _choose_scales(module: torch.nn.Module) -> None:
    """By each group's least and largest weight. The scales are ones that BF16 holds."""
    groups = module.weight.unflatten(1, (module.weight_scale.shape[1], -1))
    whole = getattr(module, "weight_global_scale", None)
    if whole is not None:
        whole.copy_(generate_gparam(groups.min(), groups.max()))
    if hasattr(module, "input_global_scale"):
        module.input_global_scale.fill_(1)
    scales, zero_points = calculate_qparams(
        groups.amin(2), groups.amax(2), module.quantization_scheme.weights, whole
    )
    module.weight_scale.copy_(scales.bfloat16())
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.copy_(zero_points)


def _in_16_bits(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    def is_wide(name: str) -> bool:
        return tensors[name].dtype == torch.float32 and "global" not in name

    return {name: each.bfloat16() if is_wide(name) else each for name, each in tensors.items()}
