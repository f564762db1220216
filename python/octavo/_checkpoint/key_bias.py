"""Qwen2's K biases, which can be too large for an FP8 cache."""

import struct
from collections.abc import Iterator, Mapping

from octavo._checkpoint.weights import StoredTensor

# From here on, neighbouring FP8 values are 4 or more apart: wider than a key's usual spread.
_LARGE_BIAS = 32


def layers_with_large_key_bias(weights: Mapping[str, StoredTensor], num_layers: int) -> list[int]:
    """A bias that is missing or of the wrong type is left for the engine to refuse."""
    biases = (weights.get(f"model.layers.{i}.self_attn.k_proj.bias") for i in range(num_layers))
    return [
        layer
        for layer, bias in enumerate(biases)
        if bias and any(abs(value) >= _LARGE_BIAS for value in _values(bias))
    ]


def _values(tensor: StoredTensor) -> Iterator[float]:
    if tensor.dtype == "bfloat16":  # The upper half of a float32.
        halves = struct.iter_unpack("2s", tensor.data)
        return (struct.unpack("<f", b"\0\0" + half)[0] for (half,) in halves)
    code = {"float16": "<e", "float32": "<f"}.get(tensor.dtype)
    return (value for (value,) in (struct.iter_unpack(code, tensor.data) if code else ()))
