"""Refusals and failures. Each dialect gives them its own form."""

import logging

from octavo._checks import BadInput
from octavo._reply.tools import BadTools
from octavo._requests.prompts import PromptTooLong

_log = logging.getLogger("octavo")


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message.encode(errors="replace").decode())
        self.status = status
        self.param = param
        """The field at fault."""
        self.code = code
        """OpenAI's name for it, where clients look for one."""
        self.excess: tuple[int, int] | None = None
        """For a prompt that is too long: its tokens, and the most that it may have."""
        self.last_events = b""
        """What ends the stream that it interrupted."""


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
