"""The server's own options. The engine's are `EngineOptions`."""

from collections.abc import Sequence
from dataclasses import dataclass

from octavo._stall import DEFAULT_STEP_TIMEOUT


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
    stream_tool_arguments: bool = False
    strict_fields: bool = False
    special_tokens_in_messages: bool = False
    api_keys: Sequence[str] = ()
    health_ignores_load: bool = False

    max_body_bytes: int = 8 * 2**20
    max_n: int = 128
    max_queue_len: int = 2048
    """Completions that have been accepted and not yet delivered, running ones included."""
    max_request_memory: int = 512 * 2**20
    max_queue_memory: int = 4096 * 2**20
    """Of all accepted requests. Both are bytes, as `protocol.cost` estimates them."""
    max_stored_bytes: int = 256 * 2**20
    """Of the conversations that `previous_response_id` can go on from."""

    # In seconds.
    client_timeout: float = 60
    step_timeout: float = DEFAULT_STEP_TIMEOUT
    shutdown_timeout: float = 30
    log_interval: float = 10
