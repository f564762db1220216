"""Refusals and failures. Each dialect gives them its own form."""

import contextlib
import logging
from collections.abc import Iterator

from octavo._checks import BadInput
from octavo._reply.tools import BadTools
from octavo._requests.prompts import PromptTooLong

_log = logging.getLogger("octavo")

REASONS = {
    400: (
        *("invalid_value", "invalid_http", "invalid_json", "invalid_conversation"),
        *("invalid_schema", "missing_field", "unknown_field", "unsupported_field"),
        *("context_length_exceeded", "previous_response_not_found", "request_too_costly"),
        *("cors_origin", "cors_method", "cors_header"),
    ),
    401: ("invalid_api_key",),
    404: ("unknown_route", "unknown_model"),
    405: ("wrong_method",),
    408: ("body_stalled",),
    413: ("body_too_large",),
    415: ("content_encoding",),
    500: ("server_error",),
    503: ("shutting_down", "queue_full", "queue_memory_full"),
}
"""By status: what the log and the metrics call an error. The first is the default."""


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        *,
        reason: str | None = None,
    ) -> None:
        super().__init__(message.encode(errors="replace").decode())
        self.status = status
        self.param = param
        """The field at fault."""
        self.code = code
        """OpenAI's name for it, where clients look for one."""
        self.reason = reason or code or REASONS[status][0]
        """One of `REASONS`. Unlike the message and `param`, it never quotes the request."""
        self.excess: tuple[int, int] | None = None
        """For a prompt that is too long: its tokens, and the most that it may have."""
        self.last_events = b""
        """What ends the stream that it interrupted."""


@contextlib.contextmanager
def refusing_as(reason: str) -> Iterator[None]:
    """Gives `reason` to any `BadInput` that is not of a more telling class."""
    try:
        yield
    except BadInput as fault:
        if type(fault) is not BadInput:
            raise
        raise ApiError(400, str(fault), reason=reason) from None


def as_api_error(fault: Exception, request_id: str) -> ApiError:
    """A fault that is not the request's is logged, and the client is not told its cause."""
    match fault:
        case ApiError():
            error = fault
        case PromptTooLong():
            error = ApiError(400, str(fault), code="context_length_exceeded")
            error.excess = (fault.length, fault.most)
        case BadInput():
            error = ApiError(400, str(fault), fault.field if isinstance(fault, BadTools) else None)
        case _:
            _log.error("request %s failed", request_id, exc_info=fault)
            error = ApiError(500, f"the server failed; its log has request {request_id}")
    # Its frames hold the request, in a cycle that might not be collected for long.
    fault.__traceback__ = fault.__context__ = None
    return error
