"""Decoding tokens as they arrive, and watching the text for stop strings."""

import codecs
from collections.abc import Mapping, Sequence

from octavo._text.markup import PLAIN, Markup
from octavo._text.thoughts import ThoughtSplitter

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
        self._include_stop = include_stop
        self._decoder = Utf8Decoder(errors="replace")
        self._splitter = ThoughtSplitter(markup.thinking)
        # The last characters wait here, since they may turn out to begin a stop string.
        self._held = ""
        self._max_held = max(map(len, stops), default=1) - 1

    def push(self, token: int, *, may_stop: bool = True) -> str:
        """The text that `token` makes certain. Once `stop` is set, the stream is over."""
        text = self._decoder.decode(self._pieces[token])
        was_thinking = self._splitter.is_thinking
        thought, answer = self._splitter.split(text)
        self.num_reasoning_tokens += was_thinking and self._splitter.is_thinking
        if not self._stops:
            return thought + answer
        return thought + self._push_answer(self._held + answer, may_stop)

    def flush(self) -> str:
        """What was held back. An unfinished character becomes U+FFFD."""
        held = self._splitter.undecided + self._held
        self._splitter.undecided = self._held = ""
        return held + self._decoder.decode(b"", final=True)

    def _push_answer(self, text: str, may_stop: bool) -> str:
        if may_stop and (found := self._first_stop(text)):
            end, start = found
            self.stop, self._held = text[start:end], ""
            self._decoder.reset()
            return text[: end if self._include_stop else start]
        certain = max(len(text) - self._max_held, 0)
        self._held = text[certain:]
        return text[:certain]

    def _first_stop(self, text: str) -> tuple[int, int] | None:
        """The end and start of the stop string that is complete first, among those that are new."""
        spans = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := text.find(stop, max(len(self._held) - len(stop) + 1, 0))) >= 0
        ]
        return min(spans, default=None)
