"""Refusals and failures, in OpenAI's form."""

import msgspec

from octavo._checks import BadInput
from octavo._requests.prompts import PromptTooLong

_KINDS = {401: "authentication_error", 404: "not_found_error", 503: "service_unavailable_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        """The field at fault."""
        self.code = code
        """OpenAI's name for it, where clients look for one."""

    @classmethod
    def of(cls, mistake: BadInput) -> "ApiError":
        is_too_long = isinstance(mistake, PromptTooLong)
        return cls(400, str(mistake), code="context_length_exceeded" if is_too_long else None)

    def body(self) -> bytes:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        error = {
            "message": str(self).encode(errors="replace").decode(),
            "type": _KINDS.get(self.status, usual),
            "param": self.param,
            "code": self.code or self.status,
        }
        return msgspec.json.encode({"error": error})
