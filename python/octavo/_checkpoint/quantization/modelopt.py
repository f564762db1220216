"""NVIDIA ModelOpt's FP8 and NVFP4, for a whole model or layer by layer."""

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.quantization.scheme import (
    WAY_OUT,
    Encoding,
    Narrow,
    Quantization,
    everywhere,
    named,
    require_e4m3,
)
from octavo._core.spec import Code, CodeLayout, Factor, Packing, Rounding, ScaleType

_FP8 = {"FP8": Rounding.fixed, "FP8_PER_CHANNEL_PER_TOKEN": Rounding.per_row}
_NVFP4 = Packing(
    code=Code.e2m1,
    layout=CodeLayout.row_bytes,
    group_columns=16,
    scale_type=ScaleType.e4m3,
    factor=Factor.multiplies,
)


def read_modelopt(scheme: Fields) -> Quantization | None:
    for key in ("kv_cache_quant_algo", "kv_cache_scheme"):
        if isinstance(scheme.get(key), dict):
            require_e4m3(scheme.nested(key))
        elif scheme.text(key, "FP8").upper() != "FP8":
            scheme.refuse(key, "the cache's scales must be for FP8")
    algorithm = _algorithm(scheme)
    if not algorithm:
        return None
    if algorithm in _FP8:
        return Quantization("modelopt", _FP8[algorithm])
    spared = named(scheme.texts("exclude_modules") + scheme.texts("ignore"), "wide")
    if algorithm != "MIXED_PRECISION":
        return Quantization("modelopt", rules=[spared, everywhere(_encoding(scheme))])

    listed = scheme.nested("quantized_layers")
    if not listed.values:
        scheme.fail("quant_algo is MIXED_PRECISION, but quantized_layers lists no layer")
    layers = {name: listed.nested(name) for name in listed.values}
    encodings = {_algorithm(layer): _encoding(layer) for layer in layers.values()}
    roundings = {_FP8[each] for each in encodings if each in _FP8}
    if len(roundings) > 1:
        listed.fail(f"layers of both {' and '.join(_FP8)} are not supported; {WAY_OUT}")
    rules = [
        named((name for name, layer in layers.items() if _algorithm(layer) == each), encoding)
        for each, encoding in encodings.items()
    ]
    return Quantization("modelopt", next(iter(roundings), Rounding.none), [spared, *rules])


def _algorithm(scheme: Fields) -> str:
    return scheme.text("quant_algo", "").upper()


def _encoding(scheme: Fields) -> Encoding:
    if _algorithm(scheme) in _FP8:
        return "fp8"
    if _algorithm(scheme) not in ("NVFP4", "W4A16_NVFP4"):
        scheme.refuse("quant_algo", WAY_OUT)
    if scheme.integer("group_size", _NVFP4.group_columns) != _NVFP4.group_columns:
        scheme.refuse("group_size", f"NVFP4 has groups of {_NVFP4.group_columns}")
    return Narrow(_NVFP4, "weight", "weight_scale", factor="weight_scale_2")
