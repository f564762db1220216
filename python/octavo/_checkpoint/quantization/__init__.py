"""Which format a checkpoint's weights are in. Each module here reads one library's description."""

from collections.abc import Callable

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.quantization.auto_round import read_auto_round
from octavo._checkpoint.quantization.awq import read_awq
from octavo._checkpoint.quantization.compressed_tensors import read_compressed_tensors
from octavo._checkpoint.quantization.fp8 import read_fp8
from octavo._checkpoint.quantization.gptq import read_gptq
from octavo._checkpoint.quantization.modelopt import read_modelopt
from octavo._checkpoint.quantization.mxfp4 import read_mxfp4
from octavo._checkpoint.quantization.scheme import WAY_OUT, Narrow, Quantization
from octavo._core.spec import Rounding

__all__ = ["WAY_OUT", "Narrow", "Quantization", "read_quantization"]


def read_quantization(config: Fields, read_file: Callable[[str], Fields]) -> Quantization | None:
    """None if the weights are not quantised. The checkpoint may have KV scales even so."""
    key = "quantization_config" if config.get("quantization_config") else "compression_config"
    scheme = config.nested(key)
    if not scheme.has("quant_method") and (file := read_file("hf_quant_config.json")).values:
        return read_modelopt(file.nested("quantization"))
    if scheme.values:
        # Early releases of ModelOpt wrote quant_library.
        return _read(scheme, scheme.get("quant_library"))
    # AutoGPTQ and AutoAWQ at first wrote only files of their own.
    if (file := read_file("quantize_config.json")).has("bits"):
        return _read(file, "gptq")
    if (file := read_file("quant_config.json")).has("w_bit"):
        return _read(file, "awq")
    return None


def _read(scheme: Fields, usual_method: str | None) -> Quantization | None:
    match scheme.text("quant_method", usual_method).lower().replace("_", "-"):
        case "fp8":
            return read_fp8(scheme)
        case "fbgemm-fp8":
            return Quantization("fbgemm_fp8", Rounding.per_row)
        case "compressed-tensors":
            return read_compressed_tensors(scheme)
        case "modelopt":
            return read_modelopt(
                scheme.nested("quantization") if scheme.has("quantization") else scheme
            )
        case "awq":
            return read_awq(scheme)
        case "gptq":
            return read_gptq(scheme)
        case "auto-round":
            return read_auto_round(scheme)
        case "mxfp4":
            return read_mxfp4(scheme)
    scheme.refuse("quant_method", WAY_OUT)
