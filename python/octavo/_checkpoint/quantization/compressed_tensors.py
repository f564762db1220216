"""compressed-tensors: groups of modules, each in FP8, in packed integers or in FP4."""

import logging
from collections.abc import Sequence

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.quantization.scheme import (
    BLOCK,
    WAY_OUT,
    Encoding,
    Narrow,
    Quantization,
    Rule,
    any_of,
    everywhere,
    group_columns,
    integer_code,
    matching,
    require_e4m3,
)
from octavo._core.spec import Code, CodeLayout, Factor, Packing, Rounding, ScaleType

_log = logging.getLogger("octavo")

# By format: the columns of a group, the type of its scale, and what the matrix's own scale does.
_FP4 = {
    "nvfp4-pack-quantized": (16, ScaleType.e4m3, Factor.divides),
    "mxfp4-pack-quantized": (32, ScaleType.e8m0, Factor.none),
}


def read_compressed_tensors(scheme: Fields) -> Quantization | None:
    if scheme.nested("sparsity_config").text("format", "dense") != "dense":
        scheme.nested("sparsity_config").refuse("format", "use a dense checkpoint")
    if scheme.has("quantization_config"):  # As some releases of transformers saved it.
        return read_compressed_tensors(scheme.nested("quantization_config"))
    if scheme.get("transform_config"):
        scheme.refuse("transform_config", "use a checkpoint without rotations")
    if scheme.has("kv_cache_scheme"):
        require_e4m3(scheme.nested("kv_cache_scheme"))

    listed = scheme.nested("config_groups")
    groups = [
        (group, _encoding(group, group.text("format", scheme.text("format", ""))))
        for name in listed.values
        if (group := listed.nested(name)).has("weights")
    ]
    if not groups:
        return None
    fp8 = [group for group, encoding in groups if encoding == "fp8"]
    roundings = {_rounding(group.nested("input_activations")) for group in fp8}
    if len(roundings) > 1:
        scheme.fail("config_groups with unlike input_activations are not supported; " + WAY_OUT)
    rules = _rules(scheme, groups) if len(fp8) < len(groups) else ()
    return Quantization("compressed-tensors", next(iter(roundings), Rounding.none), rules)


def _rules(scheme: Fields, groups: Sequence[tuple[Fields, Encoding]]) -> list[Rule]:
    """A target that is a module's path wins over a pattern, and that over the class `Linear`."""
    paths, patterns, classes = [], [], []
    for group, encoding in groups:
        whole, *partial = _targets(group, "targets", encoding)
        paths.append(whole)
        patterns += partial
        if "Linear" in group.texts("targets"):
            classes.append(everywhere(encoding))
    return [*_targets(scheme, "ignore", "wide"), *paths, *patterns, *classes]


def _targets(scheme: Fields, key: str, encoding: Encoding) -> list[Rule]:
    """One rule for all the paths in a list, and then one for each of its patterns."""
    entries = scheme.texts(key)
    paths = any_of(entry for entry in entries if not entry.startswith("re:"))
    patterns = [entry[3:] for entry in entries if entry.startswith("re:")]
    return [matching(scheme, pattern, encoding) for pattern in (f"{paths}$", *patterns)]


def _encoding(group: Fields, packed_as: str) -> Encoding:
    weights, inputs = group.nested("weights"), group.nested("input_activations")
    kind, bits = weights.text("type", "int"), weights.integer("num_bits", 8)
    if (kind, bits) == ("float", 8):
        require_e4m3(weights)
        if weights.text("strategy", "tensor") not in ("tensor", "channel", "block"):
            weights.refuse("strategy", "FP8 weights are scaled by tensor, channel or block")
        if weights.get("block_structure", BLOCK) not in (BLOCK, "128x128"):
            weights.refuse("block_structure", f"blocks must be {BLOCK}")
        return "fp8"
    if kind == "int" and packed_as == "pack-quantized":
        packing = _integers(weights)
    elif (kind, bits) == ("float", 4) and packed_as in _FP4:
        packing = _fp4(weights, packed_as)
    else:
        weights.fail(
            f"{bits}-bit {kind} weights in the format {packed_as!r} are not supported; {WAY_OUT}"
        )
    if inputs.values and packing.code != Code.e2m1:
        group.refuse("input_activations", "these weights run with 16-bit activations")
    if inputs.values and packing.scale_type == ScaleType.e8m0:
        _log.info("MXFP4 runs with activations of 16 bits or more, though the checkpoint has fewer")
    # Early releases also saved the zero points of symmetric weights, unpacked.
    zero_points = "weight_zero_point" if packing.has_zero_points else ""
    return Narrow(
        packing, "weight_packed", "weight_scale", zero_points, "weight_g_idx", "weight_global_scale"
    )


def _integers(weights: Fields) -> Packing:
    code = integer_code(weights, "num_bits")
    strategy = weights.text("strategy", "group" if weights.has("group_size") else "tensor")
    if strategy not in ("group", "channel"):
        weights.refuse("strategy", "integer weights are scaled by group or channel")
    return Packing(
        code=code,
        layout=CodeLayout.row_words,
        group_columns=group_columns(weights, "group_size") if strategy == "group" else 0,
        has_zero_points=not weights.flag("symmetric", True),
        is_reordered=weights.get("actorder") in (True, "group", "dynamic"),
    )


def _fp4(weights: Fields, packed_as: str) -> Packing:
    columns, scale_type, factor = _FP4[packed_as]
    if weights.integer("group_size") != columns:
        weights.refuse("group_size", f"{packed_as} has groups of {columns}")
    if not weights.flag("symmetric", True):
        weights.refuse("symmetric", "FP4 has no zero points")
    return Packing(
        code=Code.e2m1,
        layout=CodeLayout.row_bytes,
        group_columns=columns,
        scale_type=scale_type,
        factor=factor,
    )


def _rounding(inputs: Fields) -> Rounding:
    if not inputs.values:
        return Rounding.none
    require_e4m3(inputs)
    match inputs.flag("dynamic"), inputs.text("strategy", "tensor"):
        case False, "tensor":
            return Rounding.fixed
        case True, "tensor" | "token":  # One scale for a whole step would tie requests together.
            return Rounding.per_row
        case True, "group" if inputs.get("group_size") == BLOCK[1]:
            return Rounding.per_group
    inputs.refuse("strategy", "use a static scale, or a dynamic one a token or 128 channels")
