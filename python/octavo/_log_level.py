"""How much is logged."""

import os

from octavo import _checks

_VARIABLE = "VLLM_LOGGING_LEVEL"
_LEVELS = ("DEBUG", "INFO", "WARNING", "WARN", "ERROR", "CRITICAL", "FATAL", "NOTSET")


def log_level() -> str:
    level = _checks.choice(_VARIABLE, os.environ.get(_VARIABLE, "").upper() or "INFO", _LEVELS)
    return "DEBUG" if level == "NOTSET" else level
