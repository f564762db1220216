"""What to send. Prompts are text, since not every server takes token ids."""

import itertools
import json
import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from octavo._text.tokenizer import Tokenizer

_log = logging.getLogger("octavo")

_VOCABULARY = """
    the of and to in is that it was for on are as with his they at be this from have or by one had
    not but what all were when we there can an your which their said if do will each about how up
    out them then she many some so these would other into has more her two like him see time could
    no make than first been its who now people my made over did down only way find use may water
    long little very after words called just where most know get through back much before go good
    new write our used me man too any day same right look think also around another came come work
"""
WORDS = _VOCABULARY.split()
_SPACED_WORDS = [f" {word}" for word in WORDS]
# The usual filter for ShareGPT, in tokens.
_SHORTEST, _LONGEST_PROMPT, _LONGEST_EXCHANGE = 4, 1024, 2048


@dataclass(frozen=True)
class FollowUp:
    """A later turn: after a pause of so many seconds, the conversation so far and then `text`."""

    pause: float
    text: str


@dataclass(frozen=True)
class Ask:
    prompt: str
    output_len: int
    is_disturbance: bool = False
    follow_ups: tuple[FollowUp, ...] = ()


@dataclass(frozen=True)
class Shape:
    """Lengths in tokens, before any special tokens or chat template."""

    input_len: int
    output_len: int
    prefix_len: int = 0
    """Of `input_len`, how many begin every prompt alike."""
    long_input_len: int = 0
    long_every: int = 0
    """Every such request is a disturbance: `long_input_len` tokens in, one out. 0 is never."""


SHAPES = {
    "random": Shape(1024, 128),
    "sonnet": Shape(550, 150, prefix_len=200),
    "disturbed": Shape(128, 256, long_input_len=4096, long_every=8),
}


def made_up_text(tokens: int, tokenizer: Tokenizer, generator: random.Random) -> str:
    """Common words in random order."""
    draft = "".join(generator.choices(_SPACED_WORDS, k=tokens))
    (ids,) = tokenizer.encode([draft], add_special_tokens=False)
    return tokenizer.pieces(skip_special_tokens=True).text(ids[:tokens])


def synthetic(shape: Shape, tokenizer: Tokenizer, generator: random.Random) -> Iterator[Ask]:
    """Made-up prompts, without end."""

    def text(tokens: int) -> str:
        return made_up_text(tokens, tokenizer, generator)

    prefix = text(shape.prefix_len)
    for number in itertools.count(1):
        if shape.long_every and number % shape.long_every == 0:
            yield Ask(text(shape.long_input_len), 1, is_disturbance=True)
        else:
            yield Ask(prefix + text(shape.input_len - shape.prefix_len), shape.output_len)


def sharegpt(
    path: Path, output_len: int | None, tokenizer: Tokenizer, generator: random.Random
) -> Iterator[Ask]:
    """Each conversation's first question, asking for as many tokens as its answer has."""
    exchanges = _read_exchanges(path)
    generator.shuffle(exchanges)
    usable = []
    for question, answer in exchanges:
        asked, answered = map(len, tokenizer.encode([question, answer], add_special_tokens=False))
        fits = _SHORTEST <= asked <= _LONGEST_PROMPT and asked + answered <= _LONGEST_EXCHANGE
        if fits and answered >= _SHORTEST:
            usable.append(Ask(question, output_len or answered))
            yield usable[-1]
    if not usable:
        raise ValueError(
            f"{path} has no question of {_SHORTEST} to {_LONGEST_PROMPT} tokens with an answer "
            f"of {_SHORTEST} or more, and at most {_LONGEST_EXCHANGE} together"
        )
    _log.warning("%s has only %d usable conversations: repeats may be cached", path, len(usable))
    yield from itertools.cycle(usable)


def _read_exchanges(path: Path) -> list[tuple[str, str]]:
    exchanges: list[tuple[str, str]] = []
    records = _read_records(path)
    for number, record in enumerate(records, start=1):
        turns = record.get("conversations") if isinstance(record, dict) else None
        if not isinstance(turns, list) or not all(map(_is_turn, turns)):
            raise ValueError(
                f"{path}: record {number} is not like "
                '{"conversations": [{"from": "human", "value": "..."}, ...]}'
            )
        pairs = (
            (question["value"], answer["value"])
            for question, answer in itertools.pairwise(turns)
            if _is_human(question["from"]) and not _is_human(answer["from"])
        )
        exchanges += itertools.islice(pairs, 1)
    if skipped := len(records) - len(exchanges):
        _log.warning('%s: %d records have no answered turn from "human" or "user"', path, skipped)
    return exchanges


def _read_records(path: Path) -> list[object]:
    """A JSON array, or records one after another, as in JSON Lines."""
    data, decoder, records = path.read_bytes(), json.JSONDecoder(), []
    try:
        text, end = data.decode(json.detect_encoding(data)).rstrip(), 0
        while end < len(text):
            if text[end].isspace():
                end += 1
                continue
            value, end = decoder.raw_decode(text, end)
            records += value if isinstance(value, list) else [value]
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON or JSON Lines in Unicode ({error})") from None
    return records


def _is_turn(turn: object) -> bool:
    return isinstance(turn, dict) and all(isinstance(turn.get(k), str) for k in ("from", "value"))


def _is_human(speaker: str) -> bool:
    return speaker.strip().lower() in ("human", "user")
