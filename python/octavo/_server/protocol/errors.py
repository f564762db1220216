"""Refusals and failures, in OpenAI's form."""

import msgspec

_KINDS = {401: "authentication_error", 404: "not_found_error", 503: "service_unavailable_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        """The field at fault."""

    def body(self) -> bytes:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        error = {
            "message": str(self).encode(errors="replace").decode(),
            "type": _KINDS.get(self.status, usual),
            "param": self.param,
            "code": self.status,
        }
        return msgspec.json.encode({"error": error})
