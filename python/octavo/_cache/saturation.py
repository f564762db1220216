"""Warnings about keys and values that were too large for their scales."""

import logging
from collections.abc import Mapping

from octavo._core import engine as native
from octavo._core.spec import AttentionSpec

_log = logging.getLogger("octavo")

_SHARE_THAT_MATTERS = 1e-4


class SaturationWatch:
    def __init__(self, engine: native.Engine, mixers: Mapping[int, AttentionSpec]) -> None:
        self._engine = engine
        self._widths = {layer: mixer.kv_heads * mixer.head_dim for layer, mixer in mixers.items()}
        """Of a token's keys, in each layer."""
        self._reported: set[str] = set()

    def check(self) -> None:
        """Warns once for each layer's keys, and once for its values."""
        tokens = max(1, self._engine.stats().computed_tokens)
        shares = {
            f"layer {layer} {half}": min(1.0, count / (tokens * self._widths[layer]))
            for layer, counts in enumerate(self._engine.saturated())
            for half, count in zip("KV", counts, strict=True)
            if layer in self._widths and count > _SHARE_THAT_MATTERS * tokens * self._widths[layer]
        }
        if new := [place for place in shares if place not in self._reported]:
            self._reported.update(new)
            _log.warning(
                "the cache clipped numbers that were too large for it (%s), which harms answers; "
                "run `octavo calibrate` on text like yours, and pass its file as kv_scales",
                ", ".join(f"{place}: {shares[place]:.2%}" for place in new),
            )
