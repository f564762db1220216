"""AWQ, in the packing that AutoAWQ calls GEMM."""

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.quantization.extensions import dynamic_rules, require_plain
from octavo._checkpoint.quantization.scheme import Narrow, Quantization, group_columns
from octavo._core.spec import Code, CodeLayout, Packing


def read_awq(scheme: Fields) -> Quantization:
    return Quantization("awq", rules=dynamic_rules(scheme, awq_narrow))


def awq_narrow(scheme: Fields) -> Narrow:
    for key in ("version", "format", "checkpoint_format"):
        if scheme.text(key, "gemm").lower() != "gemm":
            scheme.refuse(key, "AWQ weights must have the gemm packing")
    if scheme.get("backend") == "llm-awq":
        scheme.refuse("backend", "AWQ weights must have AutoAWQ's packing")
    require_plain(scheme)
    bits, group = ("w_bit", "q_group_size") if scheme.has("w_bit") else ("bits", "group_size")
    if scheme.integer(bits) != 4:
        scheme.refuse(bits, "AWQ weights must have 4 bits")
    packing = Packing(
        code=Code.int4,
        layout=CodeLayout.shuffled_words,
        group_columns=group_columns(scheme, group),
        has_zero_points=True,
    )
    return Narrow(packing, "qweight", "scales", "qzeros")
