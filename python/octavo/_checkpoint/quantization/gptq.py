"""GPTQ, as AutoGPTQ, GPTQModel and transformers write it."""

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.quantization.scheme import (
    Narrow,
    Quantization,
    everywhere,
    group_columns,
    integer_code,
    matching,
    named,
)
from octavo._core.spec import CodeLayout, Packing


def read_gptq(scheme: Fields) -> Quantization:
    """Each key of `dynamic` is a pattern of modules, which `-:` spares and `+:` gives settings."""
    usual = everywhere(_narrow(scheme))
    rules = [] if scheme.flag("lm_head") else [named(["lm_head"], "wide")]
    dynamic = scheme.nested("dynamic")
    for key in dynamic.values:
        if key.startswith("-:"):
            rules.append(matching(dynamic, key[2:], "wide"))
            continue
        changes = dynamic.nested(key)
        own = Fields({**scheme.values, **changes.values}, changes.source)
        rules.append(matching(dynamic, key.removeprefix("+:"), _narrow(own)))
    return Quantization("gptq", rules=[*rules, usual])


def _narrow(scheme: Fields) -> Narrow:
    format_key = "checkpoint_format" if scheme.has("checkpoint_format") else "format"
    version = scheme.text(format_key, "gptq").lower()
    if version not in ("gptq", "gptq_v2"):
        scheme.refuse(format_key, "GPTQ weights must have the gptq or gptq_v2 packing")
    if scheme.text("pack_dtype", "int32").removeprefix("torch.") != "int32":
        scheme.refuse("pack_dtype", "GPTQ weights must be packed in int32")
    for key in ("is_marlin_format", "adapter", "rotation"):
        if scheme.get(key):
            scheme.refuse(key, "use a plain GPTQ checkpoint")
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
