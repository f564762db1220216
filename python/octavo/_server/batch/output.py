"""A batch's output file, which holds whole lines whenever the run ends."""

import contextlib
import fcntl
import logging
import os
import shutil
from array import array
from collections.abc import Iterator, Sequence
from io import FileIO
from pathlib import Path

from octavo._server.batch.jsonl import trimmed

_log = logging.getLogger("octavo")

NOWHERE = -1
"""The offset of a line that is not in the file."""


class Output:
    """Nothing is made or changed before `begin`. A pipe or a terminal can only be appended to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_file = path.is_file() or not path.exists()
        self._target = path.resolve() if self.is_file else path
        self._file: FileIO | None = None
        if path.is_file():
            self._opened()  # To lock it.

    def begin(self, size: int) -> None:
        """Keeps the first `size` bytes."""
        file = self._opened()
        if not self.is_file:
            return
        with self._naming_errors():
            file.truncate(size)
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                file.write(b"\n")

    def append(self, line: bytes) -> int:
        """Returns its offset. It goes straight to the kernel, and so outlives this process."""
        file, rest = self._opened(), memoryview(line)
        with self._naming_errors():
            offset = file.seek(0, os.SEEK_END) if self.is_file else 0
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            finally:
                if rest and self.is_file:
                    file.truncate(offset)
        return offset

    def rewrite(self, offsets: Sequence[int]) -> "array[int]":
        """Keeps only the lines at `offsets`, in that order, and returns where they now are.

        A copy takes the file's place once it is whole, so a failure loses nothing.
        """
        path, moved = self._target, array("q")
        draft = path.with_name(f".{path.name}.draft")
        with self._naming_errors(), path.open("rb") as old:
            try:
                draft.unlink(missing_ok=True)
                with draft.open("xb") as new:
                    shutil.copymode(path, draft)
                    for offset in offsets:
                        moved.append(NOWHERE if offset == NOWHERE else new.tell())
                        if offset != NOWHERE:
                            old.seek(offset)
                            new.write(trimmed(old.readline()) + b"\n")
                    new.flush()
                    os.fsync(new.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        self.close()
        self._opened()
        return moved

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None

    def _opened(self) -> FileIO:
        if self._file is None:
            with self._naming_errors():
                self._file = FileIO(self._target, "a+" if self.is_file else "a")
            if self.is_file:
                self._lock(self._file)
        return self._file

    def _lock(self, file: FileIO) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another run is writing {self.path}") from None
        except OSError as error:  # Some cluster file systems have no locks.
            _log.warning("cannot lock %s against a second run: %s", self.path, error.strerror)

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(f"cannot write {self.path}: {error.strerror}") from None
