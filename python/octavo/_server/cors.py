"""Cross-origin resource sharing: which web pages a browser lets call the server."""

from collections.abc import Collection, Mapping

from octavo._server.options import ServerOptions
from octavo._server.protocol.errors import ApiError

_ALWAYS_ALLOWED = ("accept", "accept-language", "content-language", "content-type")
_EXPOSED = "X-Request-Id, Request-Id, Retry-After"
_PREFLIGHT_SECONDS = 600
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def is_preflight(method: str, headers: Mapping[str, str]) -> bool:
    return (
        method == "OPTIONS" and "Origin" in headers and "Access-Control-Request-Method" in headers
    )


class Cors:
    """Its methods take a request's headers, and give headers for the response."""

    def __init__(self, options: ServerOptions) -> None:
        self._origins = {_as_browsers_send(origin) for origin in options.allowed_origins}
        self._methods = {method.lower() for method in options.allowed_methods}
        self._headers = {*_ALWAYS_ALLOWED, *(name.lower() for name in options.allowed_headers)}
        self._allows_credentials = options.allow_credentials

    def response_headers(self, request: Mapping[str, str]) -> dict[str, str]:
        """For any response. Without them, a browser hides it from the page."""
        if not self._origins:
            return {}
        headers, origin = {"Vary": "Origin"}, request.get("Origin")
        if origin is None or not _allows(self._origins, origin):
            return headers
        # A browser takes no wildcard for a request with credentials.
        is_public = "*" in self._origins and not self._allows_credentials
        headers["Access-Control-Allow-Origin"] = "*" if is_public else origin
        headers["Access-Control-Expose-Headers"] = _EXPOSED
        if self._allows_credentials:
            headers["Access-Control-Allow-Credentials"] = "true"
        return headers

    def preflight_headers(self, request: Mapping[str, str]) -> dict[str, str]:
        """What a preflight gets besides. Raises if it asks for anything that is not allowed."""
        method = request["Access-Control-Request-Method"]
        names = request.get("Access-Control-Request-Headers", "").replace(",", " ").split()
        for kind, allowed, asked in (
            ("origin", self._origins, [request["Origin"]]),
            ("method", self._methods, [method]),
            ("header", self._headers, names),
        ):
            for each in asked:
                if not _allows(allowed, each):
                    message = f"the {kind} {each[:100]!r} is not allowed (--allowed-{kind}s)"
                    raise ApiError(400, message, reason=f"cors_{kind}")
        return {
            "Access-Control-Allow-Methods": method,
            "Access-Control-Allow-Headers": ", ".join(names),
            "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
        }


def _as_browsers_send(origin: str) -> str:
    """In lower case, and without its scheme's default port."""
    origin = origin.lower()
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))


def _allows(allowed: Collection[str], asked: str) -> bool:
    """What is allowed goes back in a header, so even a wildcard takes only plain text."""
    is_plain = asked.isascii() and asked.isprintable()
    return is_plain and ("*" in allowed or asked.lower() in allowed)
