"""Warnings about keys and values that were too large for their scales."""

import logging

from octavo._core import engine as native

_log = logging.getLogger("octavo")

_SHARE_THAT_MATTERS = 1e-4


class SaturationWatch:
    def __init__(self, engine: native.Engine, elements_per_token: int) -> None:
        self._engine = engine
        self._elements_per_token = elements_per_token
        """Of one layer's keys."""
        self._reported: set[str] = set()

    def check(self) -> None:
        """Warns once for each layer's keys, and once for its values."""
        written = max(1, self._engine.stats().computed_tokens) * self._elements_per_token
        shares = {
            f"layer {layer} {half}": min(1.0, count / written)
            for layer, counts in enumerate(self._engine.saturated())
            for half, count in zip("KV", counts, strict=True)
            if count > _SHARE_THAT_MATTERS * written
        }
        if new := [place for place in shares if place not in self._reported]:
            self._reported.update(new)
            _log.warning(
                "the cache clipped numbers that were too large for it (%s), which harms answers; "
                "run `octavo calibrate` on text like yours, and pass its file as kv_scales",
                ", ".join(f"{place}: {shares[place]:.2%}" for place in new),
            )
