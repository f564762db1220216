"""Telling what has stopped from what is only slow."""

import ctypes
import math
import time

from octavo._core import engine as native
from octavo._device import choose_device
from octavo._options import EngineOptions

DEFAULT_STEP_TIMEOUT = 300.0
LOOK_SECONDS = 0.25
"""How often a `StallClock` should be asked, at the least."""


class StallClock:
    """Counts time without progress. Time in which the whole process stood still is left out."""

    def __init__(self, seconds: float) -> None:
        self._limit = seconds
        self._stalled = 0.0
        self._last_look = time.monotonic()

    def has_run_out(self, *, progressed: bool) -> bool:
        then, self._last_look = self._last_look, time.monotonic()
        gap = min(self._last_look - then, 2 * LOOK_SECONDS)
        self._stalled = 0.0 if progressed else self._stalled + gap
        return self._stalled > self._limit


def offline_step_timeout(options: EngineOptions) -> float:
    """A step on the CPU can be very slow, but cannot hang."""
    if options.step_timeout is not None:
        return options.step_timeout
    return DEFAULT_STEP_TIMEOUT if choose_device(options.device) == "cuda" else math.inf


class HungStep(RuntimeError):
    pass


class StepWatch:
    def __init__(self, engine: native.Engine, seconds: float, option: str) -> None:
        """`option` is what the user sets `seconds` with."""
        self._engine = engine
        self._clock = StallClock(seconds)
        self._steps = 0
        self._complaint = f"a step has run for more than {seconds:g} s ({option})"

    def check(self, *, had_events: bool) -> None:
        """Call it after every poll."""
        stats = self._engine.stats()
        is_alive = had_events or stats.steps != self._steps or not stats.running + stats.waiting
        self._steps = stats.steps
        if self._clock.has_run_out(progressed=is_alive):
            raise HungStep(self._complaint)


def never_close(engine: native.Engine) -> None:
    """For an engine whose thread cannot be joined. It is not even freed at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
