"""Who gets in: API keys, and the places in the queue."""

import contextlib
import hashlib
import hmac
from collections.abc import Iterator, Sequence

from octavo._server.protocol.errors import ApiError


class Keys:
    def __init__(self, keys: Sequence[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def check(self, authorization: str) -> None:
        """Digests have one length, and all are compared, so the time taken tells nothing."""
        if not self._digests:
            return
        scheme, _, key = authorization.partition(" ")
        given = _digest(key.strip())
        matches = [hmac.compare_digest(given, digest) for digest in self._digests]
        if not any(matches) or scheme.lower() != "bearer":
            raise ApiError(401, "the API key is missing or wrong; send Authorization: Bearer KEY")


class Admission:
    """A request takes a place when it arrives, and one for each further completion once read."""

    def __init__(self, places: int) -> None:
        self.taken = 0
        self._places = places
        self._closed_because: str | None = None
        self._ids: set[str] = set()

    def close(self, reason: str) -> None:
        """Requests that already have a place go on."""
        self._closed_because = reason

    def check_open(self) -> None:
        """Raises unless a request that arrived now would be let in."""
        if self._closed_because is not None:
            raise ApiError(503, self._closed_because)
        self._check_room(1)

    @contextlib.contextmanager
    def hold(self, places: int, request_id: str | None = None) -> Iterator[None]:
        if request_id in self._ids:
            raise ApiError(400, f"request_id {request_id} is in use; choose another", "request_id")
        self._check_room(places)
        ids = set() if request_id is None else {request_id}
        self.taken += places
        self._ids |= ids
        try:
            yield
        finally:
            self.taken -= places
            self._ids -= ids

    def _check_room(self, places: int) -> None:
        if self.taken + places > self._places:
            raise ApiError(
                503, f"the queue of {self._places} completions is full (--max-queue-len); try later"
            )


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
