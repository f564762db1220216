"""AutoFP8's format, and the one with blocks. The tensors say what is FP8, with what scales."""

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.quantization.scheme import BLOCK, Quantization
from octavo._core.spec import Rounding


def read_fp8(scheme: Fields) -> Quantization:
    if scheme.text("fmt", "e4m3") != "e4m3":
        scheme.refuse("fmt", "FP8 weights must be e4m3")
    if scheme.get("weight_block_size", BLOCK) != BLOCK:
        scheme.refuse("weight_block_size", f"blocks must be {BLOCK}")
    match scheme.text("activation_scheme", "dynamic"):
        case "static":
            return Quantization("fp8", Rounding.fixed)
        case "dynamic":
            return Quantization(
                "fp8", Rounding.per_group if scheme.has("weight_block_size") else Rounding.per_row
            )
    scheme.refuse("activation_scheme", "it must be static or dynamic")
