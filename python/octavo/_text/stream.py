"""Decoding tokens as they arrive, and watching the text for stop strings."""

import codecs
from collections.abc import Mapping, Sequence

from octavo._text.markup import FLAG, PLAIN, Markup
from octavo._text.prefixes import Prefixes

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """Turns tokens into deltas of text. A delta holds whole characters and is never taken back."""

    def __init__(
        self,
        pieces: Mapping[int, bytes],
        stops: Sequence[str] = (),
        *,
        include_stop: bool = False,
        markup: Markup = PLAIN,
    ) -> None:
        """Stop strings are sought in the answer, and not in a thought before it."""
        self.stop: str | None = None
        """The stop string that ended the text, once one has."""
        self.num_reasoning_tokens = 0
        self._pieces = pieces
        self._stops = stops
        self._stop_prefixes = Prefixes(stops) if stops else None
        self._include_stop = include_stop
        self._decoder = Utf8Decoder(errors="replace")
        self._markers = markup.markers
        self._splitter = markup.make_splitter() if markup.make_splitter else None
        self._held = ""
        """The end of the answer so far, if a stop string begins with it."""

    def push(self, token: int, *, may_stop: bool = True) -> str:
        """The text that `token` makes certain. Once `stop` is set, the stream is over."""
        if token in self._markers:
            return self._push_marker(self._markers[token], may_stop)
        text = self._decoder.decode(self._pieces[token])
        thought, answer = self._split(text) if self._splitter else ("", text)
        if self._stop_prefixes is None:
            return thought + answer
        text = self._held + answer
        if may_stop and (found := self._first_stop(text)):
            end, start = found
            self.stop, self._held = text[start:end], ""
            self._decoder.reset()
            return thought + text[: end if self._include_stop else start]
        certain = self._stop_prefixes.unfinished(text)
        self._held = text[certain:]
        return thought + text[:certain]

    def flush(self) -> str:
        """What was held back. An unfinished character becomes U+FFFD."""
        held, self._held = self._held, ""
        if self._splitter:
            held, self._splitter.undecided = held + self._splitter.undecided, ""
        return held + self._decoder.decode(b"", final=True)

    def _push_marker(self, name: str, may_stop: bool) -> str:
        """A marker is no text, so a stop string can match it only as a whole."""
        held, self._held = self._held, ""
        thought, answer = self._split(self._decoder.decode(b"", final=True) + FLAG + name)
        if answer and may_stop and name in self._stops:
            self.stop = name
            answer = answer if self._include_stop else answer.removesuffix(FLAG + name)
        return held + thought + answer

    def _split(self, text: str) -> tuple[str, str]:
        if self._splitter is None:
            return "", text
        was_thinking = self._splitter.is_thinking
        parts = self._splitter.split(text)
        self.num_reasoning_tokens += was_thinking and self._splitter.is_thinking
        return parts

    def _first_stop(self, text: str) -> tuple[int, int] | None:
        """The end and start of the stop string that is complete first, among those that are new."""
        spans = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := text.find(stop, max(len(self._held) - len(stop) + 1, 0))) >= 0
        ]
        return min(spans, default=None)
