"""How much is logged, and where it goes when the program has not said."""

import logging
import os

from octavo import _checks

_VARIABLE = "VLLM_LOGGING_LEVEL"
_LEVELS = ("DEBUG", "INFO", "WARNING", "WARN", "ERROR", "CRITICAL", "FATAL", "NOTSET")

_log = logging.getLogger("octavo")


def log_level() -> str:
    level = _checks.choice(_VARIABLE, os.environ.get(_VARIABLE, "").upper() or "INFO", _LEVELS)
    return "DEBUG" if level == "NOTSET" else level


def show_log_by_default() -> None:
    """Start-up is reported on stderr, unless the program has set up logging of its own."""
    if _log.level == logging.NOTSET:
        _log.setLevel(log_level())
    if not _log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("octavo: %(message)s"))
        handler.addFilter(lambda _: not logging.getLogger().handlers)
        _log.addHandler(handler)
