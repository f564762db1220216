"""A log that never makes the server wait, even if nobody reads it."""

import logging
import os
import queue
import threading
import time
from collections.abc import Sequence

_LINES_KEPT = 4096
_FLUSH_SECONDS = 1.0
_STDERR = 2


class StderrLog(logging.Handler):
    """A thread of its own writes the lines. Those that find its queue full are counted."""

    def __init__(self) -> None:
        super().__init__()
        self.dropped = 0
        self._reported = 0
        self._lines: queue.Queue[str] = queue.Queue(_LINES_KEPT)
        self.setFormatter(logging.Formatter("octavo: %(message)s"))
        threading.Thread(target=self._write_lines, name="octavo-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._lines.put_nowait(self.format(record))
        except queue.Full:
            self.dropped += 1
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def _write_lines(self) -> None:
        while True:
            lines = [self._lines.get()]
            lines += (self._lines.get() for _ in range(self._lines.qsize()))
            self._write(lines)
            if news := self.dropped - self._reported:
                self._reported += news
                self._write([f"octavo: {news} log lines were dropped; stderr was not being read"])
            for _ in lines:
                self._lines.task_done()

    def _write(self, lines: Sequence[str]) -> None:
        """Past `sys.stderr`, whose lock a stuck write would hold against every other thread."""
        data = "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")
        try:
            while data:
                data = data[os.write(_STDERR, data) :]
        except OSError:
            self.dropped += len(lines)
            self._reported += len(lines)  # There is nowhere to report them.


def log_without_waiting() -> None:
    """Takes over every logger and warning, unless the program has log handlers of its own."""
    logging.basicConfig(handlers=[StderrLog()])
    logging.captureWarnings(True)


def dropped_lines() -> int:
    handlers = logging.getLogger().handlers
    return sum(handler.dropped for handler in handlers if isinstance(handler, StderrLog))
