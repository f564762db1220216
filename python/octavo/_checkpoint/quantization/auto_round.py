"""AutoRound's own config, for integer weights in GPTQ's packings or in AWQ's."""

import re
from collections.abc import Iterator

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.quantization.awq import awq_narrow
from octavo._checkpoint.quantization.extensions import changed
from octavo._checkpoint.quantization.gptq import gptq_narrow
from octavo._checkpoint.quantization.scheme import (
    Encoding,
    Quantization,
    Rule,
    everywhere,
    matching,
    named,
)

# By `packing_format`: what AWQ's and GPTQ's own configs call it.
_FORMATS = {
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "gemm"),
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
}


def read_auto_round(scheme: Fields) -> Quantization:
    """`extra_config` gives some modules settings of their own, by path or else by pattern."""
    if scheme.text("packing_format") not in _FORMATS:
        scheme.refuse("packing_format", f"it must be one of {', '.join(_FORMATS)}")
    usual, extra = everywhere(_encoding(scheme)), scheme.nested("extra_config")
    own = {key: _encoding(changed(scheme, extra.nested(key))) for key in extra.values}
    paths = {key: each for key, each in own.items() if re.fullmatch(r"[\w.]+", key)}
    patterns = [matching(extra, key, each) for key, each in own.items() if key not in paths]
    rules = [*_by_encoding(paths), *patterns, named(["lm_head"], "wide"), usual]
    return Quantization("auto-round", rules=rules)


def _by_encoding(paths: dict[str, Encoding]) -> Iterator[Rule]:
    """One rule for all the modules that have the same."""
    while paths:
        first = next(iter(paths.values()))
        yield named((path for path, each in paths.items() if each == first), first)
        paths = {path: each for path, each in paths.items() if each != first}


def _encoding(scheme: Fields) -> Encoding:
    if scheme.integer("bits") >= 16:
        return "wide"
    if scheme.text("data_type", "int") != "int":
        scheme.refuse("data_type", "AutoRound's weights must be integers")
    packed_as = _FORMATS[scheme.text("packing_format")]
    read = awq_narrow if packed_as == "gemm" else gptq_narrow
    return read(Fields({**scheme.values, "checkpoint_format": packed_as}, scheme.source))
