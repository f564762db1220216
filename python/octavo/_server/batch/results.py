"""Which requests of a batch have a result, and where in the output each is."""

import logging
from array import array

from octavo._server.batch.jsonl import raw_lines
from octavo._server.batch.output import NOWHERE, Output
from octavo._server.batch.requests import Requests
from octavo._server.batch.result import could_begin_a_result, read_result, result_id

_log = logging.getLogger("octavo")
_START_AFRESH = "choose another --output-file, or leave out --resume to overwrite it"
_FORMAT = "a batch file is UTF-8, with one JSON object a line, and LF or CRLF between lines"


class Results:
    """Making it only reads, so a run that fails to start leaves the output as it was."""

    def __init__(
        self, requests: Requests, output: Output, model_name: str, *, resume: bool
    ) -> None:
        self._output = output
        self._kept_bytes = 0
        self._has_old_failures = False
        self._offsets = array("q")
        """By a request's index."""
        self._match(requests, self._read_saved() if resume else {}, model_name)
        self.total = len(self._offsets)
        self.done = self.total - self._offsets.count(NOWHERE)

    def begin(self) -> None:
        """Old failures are dropped, since their requests are tried again."""
        self._output.begin(self._kept_bytes)
        if self._has_old_failures:
            self._offsets = self._output.rewrite(self._offsets)

    def has(self, index: int) -> bool:
        return self._offsets[index] != NOWHERE

    def add(self, index: int, result: bytes) -> None:
        self._offsets[index] = self._output.append(result)
        self.done += 1

    def sort(self) -> None:
        if not self._output.is_file:
            return
        try:
            self._offsets = self._output.rewrite(self._offsets)
        except OSError as error:
            _log.warning("the results are complete, but not in the input's order: %s", error)

    def _read_saved(self) -> dict[str, tuple[int, int]]:
        """By id, each success's line number and offset."""
        path, saved = self._output.path, dict[str, tuple[int, int]]()
        if not self._output.is_file:
            raise ValueError(f"--resume needs a file to read, and {path} is not one")
        if not path.exists():
            return saved
        self._kept_bytes = size = path.stat().st_size
        with path.open("rb") as file:
            for line in raw_lines(file):
                if (result := read_result(line.data)) is None:
                    if file.tell() < size or not could_begin_a_result(line.data):
                        raise ValueError(
                            f"{path}, line {line.number}: not a result; {_START_AFRESH}"
                        )
                    self._kept_bytes = line.offset  # The run was killed while it wrote this.
                elif result.error is None:
                    saved[result.id] = (line.number, line.offset)
                else:
                    self._has_old_failures = True
        return saved

    def _match(self, requests: Requests, saved: dict[str, tuple[int, int]], model: str) -> None:
        first, has_request = None, False
        for line in requests:
            first, has_request = first or line, has_request or bool(line.body)
            is_wanted = saved and line.error is None
            found = saved.pop(result_id(line, model), None) if is_wanted else None
            self._offsets.append(NOWHERE if found is None else found[1])
        if first is None:
            raise ValueError(f"{requests.name} is empty; {_FORMAT}")
        if not has_request:
            cause = f"line {first.number}: {first.error}"
            raise ValueError(f"no line of {requests.name} is a batch request; {cause}; {_FORMAT}")
        if saved:
            raise ValueError(
                f"{self._output.path}, line {min(saved.values())[0]}: this result is not of a "
                f"request in {requests.name} to the model {model}; {_START_AFRESH}"
            )
