"""The server's own options. The engine's are `EngineOptions`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from octavo._stall import DEFAULT_STEP_TIMEOUT


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model_names: Sequence[str]
    """Requests may use any of them; answers and metrics use the first."""
    model_root: str
    seed: int = 0
    chat_template: str | None = None
    """Jinja source to use in place of the model's."""
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    stream_tool_arguments: bool = False
    return_tokens_as_token_ids: bool = False
    strict_fields: bool = False
    special_tokens_in_messages: bool = False

    api_keys: Sequence[str] = ()
    root_path: str = ""
    """A proxy's prefix, with a slash at its start and none at its end."""
    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    health_ignores_load: bool = False
    log_requests: bool = True
    log_stats: bool = True

    max_body_bytes: int = 8 * 2**20
    max_n: int = 128
    max_queue_len: int = 2048
    """Completions that have been accepted and not yet delivered, running ones included."""
    max_request_memory: int = 512 * 2**20
    max_queue_memory: int = 4096 * 2**20
    """Of all accepted requests. Both are bytes, as `protocol.cost` estimates them."""
    refuses_when_full: bool = True
    """If not, whoever sends the requests must hold them back while the queue is full."""
    max_stored_bytes: int = 256 * 2**20
    """Of the conversations that `previous_response_id` can go on from."""

    # In seconds.
    client_timeout: float = 60
    step_timeout: float = DEFAULT_STEP_TIMEOUT
    shutdown_timeout: float = 30
    log_interval: float = 10
