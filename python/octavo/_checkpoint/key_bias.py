"""Qwen2's K biases, which can be too large for an FP8 cache."""

import logging
import struct
from collections.abc import Iterator, Mapping

from octavo._checkpoint.weights import StoredTensor

_log = logging.getLogger("octavo")

# From here on, neighbouring FP8 values are 4 or more apart: wider than a key's usual spread.
_LARGE_BIAS = 32


def warn_of_large_key_bias(weights: Mapping[str, StoredTensor], num_layers: int) -> None:
    """For a checkpoint with K biases that the engine has accepted."""
    peak, layer = max(
        (max(map(abs, _values(weights[f"model.layers.{layer}.self_attn.k_proj.bias"]))), layer)
        for layer in range(num_layers)
    )
    if peak >= _LARGE_BIAS:
        _log.warning(
            "layer %d has a K bias of %.0f, and an FP8 cache rounds such keys coarsely, which can "
            'ruin the output; set kv_cache_dtype to "auto", or compare with it',
            layer,
            peak,
        )


def _values(tensor: StoredTensor) -> Iterator[float]:
    if tensor.dtype == "bfloat16":  # The upper half of a float32.
        halves = struct.iter_unpack("2s", tensor.data)
        return (struct.unpack("<f", b"\0\0" + half)[0] for (half,) in halves)
    code = "<e" if tensor.dtype == "float16" else "<f"
    return (value for (value,) in struct.iter_unpack(code, tensor.data))
