"""The text that a model is measured on."""

import json
from pathlib import Path

from octavo._source import Source


class Encoder:
    def __init__(self, source: Source) -> None:
        assert source.tokenizer is not None
        self._tokenizer = source.tokenizer
        self.start = self._tokenizer.encode([""])[0][:1]
        """What the model expects before a text: a BOS token, or nothing."""

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode([text], add_special_tokens=False)[0]

    def windows(self, text: str, length: int, max_tokens: int) -> list[list[int]]:
        """Consecutive runs of `length` tokens, each with its own start. The last may be shorter."""
        # Tokenizing is slow, and a huge file is cut first. No token is so many characters long.
        tokens = self.encode(text[: 64 * max_tokens + 4096])[:max_tokens]
        step = max(1, length - len(self.start))
        windows = [self.start + tokens[i : i + step] for i in range(0, len(tokens), step)]
        if not windows or len(windows[0]) < 2:
            raise ValueError("the text and its windows need two tokens or more; give them more")
        return [window for window in windows if len(window) >= 2]


def read_text(path: Path, output: Path | None) -> str:
    """UTF-8, UTF-16 or UTF-32, with any line ends. Blank space at either end does not count.

    `output` is the file that the command will write.
    """
    path = path.expanduser()
    if not path.exists():
        raise FileNotFoundError(f"--text: there is no file {path}")
    if output and output.is_file() and output.samefile(path):
        raise ValueError(f"the result would overwrite the text in {path}; name another file")
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path} is not UTF-8 text (line {line}); save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()
