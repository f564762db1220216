"""A line in the log for each request.

An error's message may quote the request, so it is never logged. Apart from the request's id, a
line is made only of numbers and of words that the server already has: a method, a route, a reason
and a field's name. Anything else that a client sent in their place is left out.
"""

import logging
import re
import time
from collections.abc import Iterable

from octavo._server.exchange import Exchange
from octavo._server.options import ServerOptions
from octavo._server.protocol.bodies import Body
from octavo._server.protocol.errors import ApiError
from octavo._server.protocol.unsupported import SWITCHED_OFF

_log = logging.getLogger("octavo")

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_SUBJECT = re.compile(r"(?:prompt \d+: )?(\w*)")
_UNKNOWN_LOGGED = 256
_UNENFORCED_LOGGED = 20


class RequestLog:
    def __init__(self, options: ServerOptions, kinds: Iterable[type[Body]]) -> None:
        """Only the fields of `kinds`, and those known to be unsupported, are named in a refusal."""
        self._logs_requests = options.log_requests
        self._fields = {*SWITCHED_OFF, *(name for kind in kinds for name in kind.__struct_fields__)}
        self._unknown: set[str] = set()

    def write(self, exchange: Exchange, route: str | None, *, is_complete: bool) -> None:
        """`route` is None for a path that the server does not have."""
        error = exchange.error
        if error is None:
            self._warn_of_ignored(exchange)
        if not self._logs_requests:
            return
        if error is None:
            level, outcome = logging.INFO, "200" if is_complete else "disconnected"
        else:
            level = logging.ERROR if error.status == 500 else logging.WARNING
            outcome = f"{error.status} ({self._cause(error)})"
        method = exchange.method if exchange.method in _METHODS else "(unknown method)"
        line = f"{method} {route or '(unknown route)'} {outcome}"
        line += f" in {time.monotonic() - exchange.arrival:.3f} s"
        if exchange.usage is not None:
            line += f", {exchange.usage.prompt} tokens in, {exchange.usage.completion} out"
        _log.log(level, "request %s: %s", exchange.id, line)

    def _cause(self, error: ApiError) -> str:
        """An error with no `param` often begins with its field: "top_p must be in (0, 1]"."""
        subject = _SUBJECT.match(error.param or str(error))
        is_known = subject is not None and subject[1] in self._fields
        return f"{error.reason}: {subject[1]}" if subject and is_known else error.reason

    def _warn_of_ignored(self, exchange: Exchange) -> None:
        """Its client got no error, so only the log can tell. It names fields and tools."""
        for name in exchange.unknown_fields:
            if name not in self._unknown and len(self._unknown) < _UNKNOWN_LOGGED:
                self._unknown.add(name)
                more = "; no more will be named" if len(self._unknown) == _UNKNOWN_LOGGED else ""
                _log.warning("the field %a is unknown, and is ignored%s", name, more)
        if unenforced := exchange.unenforced:
            listed = ", ".join(unenforced[:_UNENFORCED_LOGGED])
            more = ", and more" if len(unenforced) > _UNENFORCED_LOGGED else ""
            _log.warning("request %s: not enforced: %s%s", exchange.id, listed, more)
