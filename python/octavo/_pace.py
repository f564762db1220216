"""Says when the engine cannot hold `target_itl_ms`."""

import logging

from octavo._core import engine as native

_log = logging.getLogger("octavo")
_LEAST_STEPS = 8
"""A cold start alone makes a few steps late."""


class PaceWatch:
    def __init__(self, engine: native.Engine, target_ms: float | None) -> None:
        self._engine = engine
        self._target_ms = target_ms

    def check(self) -> None:
        """Warns once."""
        if self._target_ms is None:
            return
        stats = self._engine.stats()
        if stats.steps_too_slow >= max(_LEAST_STEPS, stats.steps / 100):
            _log.warning(
                "target_itl_ms (%g) is out of reach: %d of %d steps took longer with no prompt "
                "chunk left to shrink, so prompts advance slowly; raise it, or lower max_num_seqs",
                self._target_ms,
                stats.steps_too_slow,
                stats.steps,
            )
            self._target_ms = None
