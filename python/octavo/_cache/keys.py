"""What a layer's biases and gains say about its keys. Bad tensors are left for the engine."""

import math
from statistics import fmean

from octavo._checkpoint.weights import is_wide_float
from octavo._core.spec import VectorSpec
from octavo._source import Source

# Over a head's channels, in root mean square. Rounding's noise in a score grows in step with it.
_LARGE_BIAS = 3
_MOST_HARM = 2


def have_large_bias(source: Source, layer: int) -> bool:
    bias = _biases(source, layer)[1]
    heads = _pairs_by_head(source, layer, [x * x for x in bias])
    return any(math.sqrt(fmean(pairs) / 2) >= _LARGE_BIAS for pairs in heads)


def suit_mixing(source: Source, layer: int) -> bool:
    """Rounding a key adds to a score a variance of Σ q²k² over channels, or Σq² Σk² / n if mixed.

    Mixing wins where queries and keys are large in the same channels, as training tends to leave
    them. It loses where biases or gains make them large in different ones.
    """
    if (mixer := source.attention.get(layer)) is None:
        return False
    if mixer.k_norm.tensors:
        q, k = ([x * x for x in _values(source, norm)] for norm in (mixer.q_norm, mixer.k_norm))
    else:
        q, k = ([1 + x * x for x in bias] for bias in _biases(source, layer))
    queries, keys = _pairs_by_head(source, layer, q), _pairs_by_head(source, layer, k)
    plain = mixed = 0.0
    for head, query in enumerate(queries if keys else ()):
        key = keys[head * len(keys) // len(queries)]
        plain += fmean(map(math.prod, zip(query, key, strict=True)))
        mixed += fmean(query) * fmean(key)
    return mixed <= _MOST_HARM * plain


def _pairs_by_head(source: Source, layer: int, squares: list[float]) -> list[list[float]]:
    """Rotation shares each pair's sum between its two channels."""
    rope = source.stored_spec.ropes[source.attention[layer].rope]
    size = rope.head_dim
    order = rope.channel_order() or range(size)
    distance = rope.pair_distance()
    pairs = [(order[i], order[i + distance]) for i in range(size) if i // distance % 2 == 0]
    starts = range(0, len(squares) - size + 1, size)
    return [[squares[at + i] + squares[at + j] for i, j in pairs] for at in starts]


def _biases(source: Source, layer: int) -> tuple[list[float], list[float]]:
    """Of the queries and of the keys."""
    mixer = source.attention[layer]
    values, q_width = _values(source, mixer.qkv_bias), mixer.heads * mixer.head_dim
    if mixer.is_gated:  # Each head of Q is followed by its gate.
        gated = range(2 * q_width)
        values = [x for i, x in enumerate(values) if i not in gated or i // mixer.head_dim % 2 == 0]
    return values[:q_width], values[q_width : q_width + mixer.kv_heads * mixer.head_dim]


def _values(source: Source, vector: VectorSpec) -> list[float]:
    tensors = [source.weights.get(name) for name in vector.tensors]
    usable = (each for each in tensors if each and is_wide_float(each) and len(each.shape) == 1)
    return [value + vector.offset for tensor in usable for value in tensor.floats()]
