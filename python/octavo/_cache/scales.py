"""KV scales: from a file, from the checkpoint or from the weights. Real value = stored * scale."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from octavo._cache.keys import suit_mixing
from octavo._checkpoint.fields import Fields
from octavo._checkpoint.modules import Weights
from octavo._checkpoint.weights import is_wide_float
from octavo._core.model import StoredTensor, kv_bounds
from octavo._files import write_whole
from octavo._source import Source

E4M3_MAX = 448

_FORMAT = "octavo-kv-scales"
_FORMAT_VERSION = 1
_SMALLEST, _LARGEST = 2.0**-126, 2.0**127  # What float32 holds in full precision.
# Rounding to FP8 can lengthen an input, and a row of weights, by 1/16 each.
_ROUNDING_ALLOWANCE = 1.15
# Under `self_attn`. AutoFP8's and compressed-tensors', ModelOpt's, and two older spellings.
_SPELLINGS = ("{}_scale", "{0}_proj.{0}_scale", "kv_scale", "{}_proj.output_scale")


class LayerScales(NamedTuple):
    """One number for each KV head. A layer that keeps a state has none."""

    k: list[float]
    v: list[float]
    mixes_keys: bool = False
    """They are the scales of keys that have been mixed."""


def from_bounds(source: Source) -> list[LayerScales]:
    """The least powers of two under which no text can saturate e4m3."""

    def scale(bound: float) -> float:
        least = bound * _ROUNDING_ALLOWANCE / E4M3_MAX
        return 2.0 ** math.ceil(math.log2(least)) if _is_usable(least) else 1.0

    bounds = kv_bounds(source.stored_spec, source.weights)
    return [
        LayerScales(list(map(scale, k)), list(map(scale, v)), suit_mixing(source, layer))
        for layer, (k, v) in enumerate(bounds)
    ]


def from_checkpoint(
    weights: Mapping[str, StoredTensor], heads: Sequence[int]
) -> list[LayerScales] | None:
    """These were measured on keys as the model makes them, so those are not mixed."""
    layers = [Weights(weights).layer(index) for index in range(len(heads))]
    for spelling in _SPELLINGS:
        names = [[f"{at.path}.self_attn.{spelling.format(half)}" for half in "kv"] for at in layers]
        if any(k in weights or v in weights for k, v in names):
            return [
                LayerScales(_stored(weights, k, count), _stored(weights, v, count))
                if count
                else LayerScales([], [])
                for (k, v), count in zip(names, heads, strict=True)
            ]
    return None


def _stored(weights: Mapping[str, StoredTensor], name: str, heads: int) -> list[float]:
    way_out = "quantise the model again, or pass kv_scales"
    if name not in weights:
        raise ValueError(f"the checkpoint has KV scales, but no tensor {name}; {way_out}")
    tensor = weights[name]
    if not is_wide_float(tensor) or math.prod(tensor.shape) not in (1, heads):
        raise ValueError(
            f"{name} is {tensor.dtype} {tensor.shape}, but it must hold one float, "
            f"or one for each of {heads} KV heads; {way_out}"
        )
    scales = tensor.floats()
    for scale in scales:
        if not _is_usable(scale):
            raise ValueError(
                f"{name} holds {scale:g}, but a scale must be positive and finite; {way_out}"
            )
    return scales * (heads // len(scales))


def from_file(path: str | os.PathLike[str], heads: Sequence[int]) -> tuple[list[LayerScales], str]:
    """Also the model that the file says it was made for, if any. Others of its shape fit too."""
    way_out = "write one for this model with `octavo calibrate`"
    if not Path(path).expanduser().is_file():
        raise FileNotFoundError(f"kv_scales: there is no file {path}; {way_out}")
    file = Fields.read(Path(path).expanduser())
    if file.get("format") != _FORMAT:
        file.fail(f"it is not a file of KV scales; {way_out}")
    if not file.has("format_version"):
        file.fail(f"format_version is missing; {way_out}")
    if file.integer("format_version") != _FORMAT_VERSION:
        file.refuse("format_version", f"this Octavo reads version {_FORMAT_VERSION}")
    layers = file.get("layers")
    if not isinstance(layers, list) or len(layers) != len(heads):
        file.fail(f"layers must list the model's {len(heads)} layers; {way_out}")

    def read(layer: int, half: str) -> list[float]:
        scales = layers[layer].get(half) if isinstance(layers[layer], dict) else None
        if not isinstance(scales, list) or len(scales) != heads[layer]:
            file.fail(f"layer {layer} needs {heads[layer]} scales for {half}; {way_out}")
        for scale in scales:
            if not _is_usable(scale):
                file.fail(f"{half} of layer {layer} holds {scale!r}, not a positive finite number")
        return list(map(float, scales))

    found = [
        LayerScales(
            read(i, "k"), read(i, "v"), Fields(layer, f"{path}: layer {i}").flag("mixes_keys")
        )
        for i, layer in enumerate(layers)
    ]
    return found, file.text("model", "")


def write_file(path: Path, scales: list[LayerScales], **notes: Any) -> None:
    """`notes` are for people."""
    layers = [layer._asdict() for layer in scales]
    content = {"format": _FORMAT, "format_version": _FORMAT_VERSION, **notes, "layers": layers}
    write_whole(path, json.dumps(content, indent=1) + "\n")


def _is_usable(scale: Any) -> bool:
    return type(scale) in (int, float) and _SMALLEST <= scale <= _LARGEST
