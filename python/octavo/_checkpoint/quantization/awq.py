"""AWQ, in the packing that AutoAWQ calls GEMM."""

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.quantization.scheme import (
    Narrow,
    Quantization,
    everywhere,
    group_columns,
    named,
)
from octavo._core.spec import Code, CodeLayout, Packing


def read_awq(scheme: Fields) -> Quantization:
    for key in ("version", "format", "checkpoint_format"):
        if scheme.text(key, "gemm").lower() != "gemm":
            scheme.refuse(key, "AWQ weights must have the gemm packing")
    if scheme.get("backend") == "llm-awq":
        scheme.refuse("backend", "AWQ weights must have AutoAWQ's packing")
    bits, group = ("w_bit", "q_group_size") if scheme.has("w_bit") else ("bits", "group_size")
    if scheme.integer(bits) != 4:
        scheme.refuse(bits, "AWQ weights must have 4 bits")
    packing = Packing(
        code=Code.int4,
        layout=CodeLayout.shuffled_words,
        group_columns=group_columns(scheme, group),
        has_zero_points=True,
    )
    spared = scheme.texts("modules_to_not_convert") + ["lm_head"] * (not scheme.flag("lm_head"))
    narrow = Narrow(packing, "qweight", "scales", "qzeros")
    return Quantization("awq", rules=[named(spared, "wide"), everywhere(narrow)])
