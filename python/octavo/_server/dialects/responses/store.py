"""The conversations that `previous_response_id` can go on from."""

import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable

_ENTRY_BYTES = 256

AskOthers = Callable[[str], Awaitable[bytes | None]]


class Store:
    """Each response has its whole conversation, as a JSON list of items. Any thread may call it.

    The one that was used longest ago goes first, so a conversation outlives its earlier turns.
    """

    def __init__(self, capacity: int, ask_others: AskOthers | None = None) -> None:
        """`ask_others` finds a response that another replica made."""
        self._room = self._capacity = capacity
        self._ask_others = ask_others
        self._items: OrderedDict[str, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def put(self, id_: str, items: bytes) -> None:
        if (size := len(items) + _ENTRY_BYTES) > self._capacity:
            return
        with self._lock:
            self._items[id_] = items
            self._room -= size
            while self._room < 0:
                self._room += len(self._items.popitem(last=False)[1]) + _ENTRY_BYTES

    def get(self, id_: str) -> bytes | None:
        with self._lock:
            if id_ in self._items:
                self._items.move_to_end(id_)
            return self._items.get(id_)

    async def find(self, id_: str) -> bytes | None:
        items = self.get(id_)
        return await self._ask_others(id_) if items is None and self._ask_others else items
