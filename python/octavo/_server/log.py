"""A log with times and levels, which never makes the server wait, even if nobody reads it."""

import logging
import os
import queue
import threading
import time
from collections.abc import Sequence

from octavo._log import log_level

ADDRESS_LOG = logging.getLogger("octavo.address")
"""For the line that says where the server listens. Scripts wait for it, so no level hides it."""

_LINES_KEPT = 4096
_FLUSH_SECONDS = 1.0
_STDERR = 2


class _Format(logging.Formatter):
    """Times are in UTC, as RFC 3339 writes them."""

    converter = staticmethod(time.gmtime)
    default_time_format = "%Y-%m-%dT%H:%M:%S"
    default_msec_format = "%s.%03dZ"


class StderrLog(logging.Handler):
    """A thread of its own writes the lines. Those that find its queue full are counted."""

    def __init__(self) -> None:
        super().__init__()
        self.dropped = 0
        self._reported = 0
        self._lines: queue.Queue[str] = queue.Queue(_LINES_KEPT)
        self.setFormatter(_Format("%(asctime)s %(levelname)s octavo: %(message)s"))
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
                notice = f"{news} log lines were dropped; stderr was not being read"
                record = logging.makeLogRecord({"msg": notice, "levelname": "WARNING"})
                self._write([self.format(record)])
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


def start_server_log() -> None:
    """Takes over every logger and warning, unless the program has log handlers of its own."""
    logging.getLogger("octavo").setLevel(log_level())
    ADDRESS_LOG.setLevel(logging.INFO)
    if not logging.getLogger().handlers:
        logging.basicConfig(handlers=[StderrLog()])
    logging.captureWarnings(True)


def flush_log() -> None:
    for handler in logging.getLogger().handlers:
        handler.flush()


def dropped_lines() -> int:
    handlers = logging.getLogger().handlers
    return sum(handler.dropped for handler in handlers if isinstance(handler, StderrLog))
