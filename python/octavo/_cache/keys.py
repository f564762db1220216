"""What a layer's biases and gains say about its keys. Bad tensors are left for the engine."""

import math
from statistics import fmean

from octavo._source import Source

# Over a head's channels, in root mean square. Rounding's noise in a score grows in step with it.
_LARGE_BIAS = 3
_MOST_HARM = 2


def have_large_bias(source: Source, layer: int) -> bool:
    bias = _vector(source, layer, "k_proj.bias") if source.config.qkv_bias else []
    heads = _pairs_by_head([x * x for x in bias], source.config.head_dim)
    return any(math.sqrt(fmean(pairs) / 2) >= _LARGE_BIAS for pairs in heads)


def suit_mixing(source: Source, layer: int) -> bool:
    """Rounding a key adds to a score a variance of Σ q²k² over channels, or Σq² Σk² / n if mixed.

    Mixing wins where queries and keys are large in the same channels, as training tends to leave
    them. It loses where biases or gains make them large in different ones.
    """
    config = source.config
    if config.qk_norm:
        q, k = ([x * x for x in _vector(source, layer, f"{half}_norm.weight")] for half in "qk")
    elif config.qkv_bias:
        q, k = ([1 + x * x for x in _vector(source, layer, f"{half}_proj.bias")] for half in "qk")
    else:
        return True
    queries, keys = _pairs_by_head(q, config.head_dim), _pairs_by_head(k, config.head_dim)
    plain = mixed = 0.0
    for head, query in enumerate(queries if keys else ()):
        key = keys[head * len(keys) // len(queries)]
        plain += fmean(map(math.prod, zip(query, key, strict=True)))
        mixed += fmean(query) * fmean(key)
    return mixed <= _MOST_HARM * plain


def _pairs_by_head(squares: list[float], head_dim: int) -> list[list[float]]:
    """Rotation shares each pair's sum between its two channels."""
    half = head_dim // 2
    starts = range(0, len(squares) - head_dim + 1, head_dim)
    return [[squares[i] + squares[i + half] for i in range(at, at + half)] for at in starts]


def _vector(source: Source, layer: int, name: str) -> list[float]:
    tensor = source.weights.get(f"model.layers.{layer}.self_attn.{name}")
    return tensor.floats() if tensor and tensor.is_wide_float else []
