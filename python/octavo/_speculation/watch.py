"""Says in the log how many drafts are accepted."""

import logging
import math
import time

from octavo._core import engine as native

_log = logging.getLogger("octavo")
_PERIOD_SECONDS = 10


class AcceptanceWatch:
    def __init__(self, engine: native.Engine) -> None:
        self._engine = engine
        self._last = engine.stats()
        self._logged_at = -math.inf

    def check(self) -> None:
        """Logs the drafts since the last line, if there were any and that line is old enough."""
        now, last = self._engine.stats(), self._last
        if now.drafts == last.drafts or time.monotonic() < self._logged_at + _PERIOD_SECONDS:
            return
        self._last, self._logged_at = now, time.monotonic()
        drafts, decodes = now.drafts - last.drafts, now.drafted_decodes - last.drafted_decodes
        accepted = sum(now.accepted_drafts) - sum(last.accepted_drafts)
        _log.info(
            "speculation: %d of %d drafts accepted (%.0f%%), or %.2f tokens a decode that had any",
            *(accepted, drafts, 100 * accepted / drafts, 1 + accepted / decodes),
        )
