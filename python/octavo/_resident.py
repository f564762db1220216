"""A model's place on its device, which it can give up and take again."""

import os
import weakref
from collections.abc import Collection

from octavo import _checks
from octavo._metrics.engine import EngineMetrics
from octavo._model import Loader, Model
from octavo._options import EngineOptions
from octavo._requests.request import RequestMaker
from octavo._stall import never_close, offline_step_timeout

ASLEEP = "the model is asleep; call wake_up() first"
_PARTS = ("weights", "kv_cache", "scheduling")


class Resident:
    """Its memory is freed with the last reference to it. Callers take turns."""

    def __init__(self, options: EngineOptions) -> None:
        self._process = os.getpid()
        self._loader = Loader(options)
        self._asleep: set[str] = set()
        self._load()
        self.maker = RequestMaker(self.model, options.seed)
        labels = {"model_name": os.fspath(options.model)}
        self.metrics = EngineMetrics(self.model.engine, self.model.max_model_len, labels)
        self.step_timeout = offline_step_timeout(options)

    @property
    def is_sleeping(self) -> bool:
        return bool(self._asleep)

    def require_awake(self) -> None:
        self.require_own_process()
        if self._asleep:
            raise RuntimeError(ASLEEP)

    def check_can_sleep(self, level: int) -> None:
        """Nothing is freed unless it can be loaded again."""
        self.require_own_process()
        if _checks.integer("level", level, 0, 2) == 0:
            return
        try:
            self._loader.check_files()
        except RuntimeError as cause:
            raise RuntimeError(
                f"the model cannot sleep, for it could not wake up: {cause}"
            ) from None

    def sleep(self, level: int) -> None:
        """Level 0 keeps the memory."""
        self.check_can_sleep(level)
        if level == 0:
            self._asleep.add("scheduling")
            return
        self.close()
        self._asleep = {"weights", "kv_cache"}

    def wake_up(self, tags: Collection[str] | None) -> bool:
        """Weights and cache come back together, once both have been named."""
        self.require_own_process()
        named = {_checks.choice("a tag", tag, _PARTS) for tag in (_PARTS if tags is None else tags)}
        if self._asleep and self._asleep <= named and not self._closer.alive:
            self._load()
            self.maker.move_to(self.model)
            self.metrics.move_to(self.model.engine)
        self._asleep -= named
        return not self._asleep

    def close(self) -> None:
        self._closer()

    def abandon(self) -> None:
        """For an engine that has hung: closing it would hang too."""
        self._closer.detach()
        never_close(self.model.engine)

    def _load(self) -> None:
        self.model = self._loader.load()
        self._closer = weakref.finalize(self, _close, self.model, self._process)  # Also at exit.

    def require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                "an LLM does not survive a fork; make it in the process that uses it"
            )


def _close(model: Model, owner_process: int) -> None:
    if os.getpid() == owner_process:
        model.engine.close()
    else:  # A forked child lacks the engine's thread, and must never try to join it.
        never_close(model.engine)
