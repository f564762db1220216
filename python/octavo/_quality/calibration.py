"""KV scales from the largest keys and values that a text gives."""

import random
from collections.abc import Iterable

from octavo._cache.keys import suit_mixing
from octavo._cache.scales import E4M3_MAX, LayerScales
from octavo._core.model import CacheFormat, Probe
from octavo._quality.text import Encoder
from octavo._source import Source

# Room for texts with larger peaks. It costs a floating-point format next to nothing.
_HEADROOM = 4

_SAMPLE = """\
The ferry left at 6:45, an hour before the storm reached the harbour. "Will it hold?" asked Mara.
Nobody answered. By noon, 3,200 of the town's 11,850 homes had lost power (see Table 2).

def median(values):
    ordered = sorted(values)  # O(n log n)
    return (ordered[len(ordered) // 2] + ordered[~(len(ordered) // 2)]) / 2

{"id": 7041, "tags": ["a", "b"], "price": 19.99, "in_stock": false}
Question: If 3x + 5 = 20, what is x? Answer: Subtract 5 and divide by 3, so x = 5.
Le train part demain matin. Der Zug fährt morgen früh. Поезд уходит утром. 火车明天早上出发。
"""


def sample_windows(source: Source, length: int) -> list[list[int]]:
    """In place of a user's text: a few kinds of writing, and then tokens drawn at random."""
    encoder = Encoder(source)
    written = encoder.start + encoder.encode(_SAMPLE)
    drawn = random.Random(0).choices(range(source.config.outline.vocab_size), k=length)
    return [(written + drawn)[:length]]


def calibrate(source: Source, windows: Iterable[list[int]], length: int) -> list[LayerScales]:
    probe = Probe(source.stored_spec, source.device, source.weights, length)
    mixed = [suit_mixing(source, layer) for layer in range(len(source.mixers))]
    formats = [CacheFormat(dtype=source.dtype, mixes_keys=mixes) for mixes in mixed]
    peaks = [([0.0] * heads, [0.0] * heads) for heads in source.kv_heads]
    for window in windows:
        probe.run(window, formats)
        for layer in source.attention:
            (k, v), (new_k, new_v) = peaks[layer], probe.peaks(layer)
            peaks[layer] = (list(map(max, k, new_k)), list(map(max, v, new_v)))
    return [
        LayerScales(list(map(_scale, k)), list(map(_scale, v)), mixes)
        for (k, v), mixes in zip(peaks, mixed, strict=True)
    ]


def _scale(peak: float) -> float:
    return peak * _HEADROOM / E4M3_MAX or 1.0
