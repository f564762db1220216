"""A plug-in that vLLM loads by itself. It adds `--attention-backend OCTAVO`, and nothing else."""

import logging
from typing import Any

__all__ = ["register"]


def register() -> Any:
    """Returns Octavo's member of vLLM's `AttentionBackendEnum`, which the first call adds."""
    # Every vLLM that shares an environment with Octavo calls this, and must still start.
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:
        AttentionBackendEnum = None
    if not hasattr(AttentionBackendEnum, "register"):
        logging.getLogger(__name__).warning("This vLLM is too old for Octavo's attention back end.")
        return None

    if "OCTAVO" not in AttentionBackendEnum.__members__:
        register_backend("OCTAVO", "octavo.compat.vllm.backend.OctavoBackend")
        # A spawned worker unpickles its configuration before it loads any plug-in.
        AttentionBackendEnum.OCTAVO.__reduce_ex__ = lambda protocol: (register, ())
    return AttentionBackendEnum.OCTAVO
