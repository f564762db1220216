"""GPTQ, as AutoGPTQ, GPTQModel and transformers write it."""

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.quantization.extensions import dynamic_rules, require_plain
from octavo._checkpoint.quantization.scheme import Narrow, Quantization, group_columns, integer_code
from octavo._core.spec import CodeLayout, Packing


def read_gptq(scheme: Fields) -> Quantization:
    return Quantization("gptq", rules=dynamic_rules(scheme, gptq_narrow))


def gptq_narrow(scheme: Fields) -> Narrow:
    format_key = "checkpoint_format" if scheme.has("checkpoint_format") else "format"
    version = scheme.text(format_key, "gptq").lower()
    if version not in ("gptq", "gptq_v2"):
        scheme.refuse(format_key, "GPTQ weights must have the gptq or gptq_v2 packing")
    if scheme.get("is_marlin_format"):
        scheme.refuse("is_marlin_format", "use a plain GPTQ checkpoint")
    require_plain(scheme)
    code = integer_code(scheme, "bits")
    group = group_columns(scheme, "group_size") if scheme.has("group_size") else 0
    packing = Packing(
        code=code,
        layout=CodeLayout.column_words,
        group_columns=group,
        has_zero_points=not scheme.flag("sym", True),
        zero_points_less_one=version == "gptq",
        is_reordered=scheme.flag("desc_act") and group > 0,
    )
    return Narrow(packing, "qweight", "scales", "qzeros", "g_idx")
