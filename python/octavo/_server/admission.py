"""Who gets in: API keys, and the queue's places and memory."""

import contextlib
import hashlib
import hmac
from collections.abc import Iterator, Mapping, Sequence

from octavo._server.options import ServerOptions
from octavo._server.protocol.cost import too_costly
from octavo._server.protocol.errors import ApiError


class Keys:
    def __init__(self, keys: Sequence[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def check(self, headers: Mapping[str, str]) -> None:
        """Digests have one length, and all are compared, so the time taken tells nothing."""
        if not self._digests:
            return
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        keys = [bearer if scheme.lower() == "bearer" else "", headers.get("X-Api-Key", "")]
        given = [_digest(key.strip()) for key in keys]
        matches = [hmac.compare_digest(each, digest) for each in given for digest in self._digests]
        if not any(matches):
            advice = "send Authorization: Bearer KEY, or x-api-key: KEY"
            raise ApiError(401, f"the API key is missing or wrong; {advice}")


class Admission:
    """A request takes a place when it arrives, one for each further completion once it is read,
    and memory as it comes to need it."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.taken = 0
        self.memory = 0
        self.ids: set[str] = set()
        self._closed_because: str | None = None

    def close(self, reason: str) -> None:
        """Requests that already have a place go on."""
        self._closed_because = reason

    def check_open(self) -> None:
        if self._closed_because is not None:
            raise ApiError(503, self._closed_because)

    def check_room(self, places: int = 1, memory: int = 0) -> None:
        if not self.options.refuses_when_full:
            return
        if self.taken + places > (limit := self.options.max_queue_len):
            message = f"the queue of {limit} completions is full (--max-queue-len); try later"
            raise ApiError(503, message, reason="queue_full")
        if self.memory + memory > (limit := self.options.max_queue_memory):
            message = f"the queue's {limit >> 20} MiB are full (--max-queue-memory); try later"
            raise ApiError(503, message, reason="queue_memory_full")

    @contextlib.contextmanager
    def admit(self) -> Iterator["Ticket"]:
        self.check_open()
        ticket = Ticket(self)
        try:
            ticket.take_places(1)
            yield ticket
        finally:
            ticket.give_back()


class Ticket:
    """What one request holds."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._places = 0
        self._memory = 0
        self._id: str | None = None

    def take_places(self, count: int) -> None:
        self._admission.check_room(places=count)
        self._admission.taken += count
        self._places += count

    def take_id(self, request_id: str | None) -> None:
        if request_id in self._admission.ids:
            raise ApiError(400, f"request_id {request_id} is in use; choose another", "request_id")
        if request_id is not None:
            self._admission.ids.add(request_id)
            self._id = request_id

    def reserve(self, size: int) -> None:
        """Holds `size` bytes in place of what it held."""
        if size > self._memory:
            self._admission.check_room(places=0, memory=size - self._memory)
        self._add(size - self._memory)

    def grow(self, size: int) -> None:
        """For an answer under way. When memory is full, those within their even share go on."""
        self._add(size)
        options = self._admission.options
        if self._memory > options.max_request_memory:
            raise too_costly(self._memory, options.max_request_memory)
        if self._memory * options.max_queue_len > options.max_queue_memory * self._places:
            self._admission.check_room(places=0)

    def shrink(self, size: int) -> None:
        self._add(-size)

    def give_back(self) -> None:
        self.reserve(0)
        self._admission.taken -= self._places
        if self._id is not None:
            self._admission.ids.remove(self._id)

    def _add(self, size: int) -> None:
        self._memory += size
        self._admission.memory += size


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
