"""The server's own options. The engine's are `EngineOptions`."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model_names: Sequence[str]
    """Requests may use any of them; answers and metrics use the first."""
    model_root: str
    seed: int = 0
    chat_template: str | None = None
    """Jinja source to use in place of the model's."""
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    api_keys: Sequence[str] = ()

    max_body_bytes: int = 8 * 2**20
    max_n: int = 128
    max_queue_len: int = 2048
    """Completions that have been accepted and not yet delivered, running ones included."""

    # In seconds.
    client_timeout: float = 60
    step_timeout: float = 300
    shutdown_timeout: float = 30
    log_interval: float = 10
