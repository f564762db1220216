"""Expressions in llguidance's dialect of Lark, the language that every grammar is written in."""

import importlib
import json
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from octavo._checks import BadInput
from octavo._structured import StructuredOutputsParams
from octavo._text import grammar_limits
from octavo._text.schemas import fit_schema

ANY_TEXT = r"/(.|\n)*/"
ANY_BYTES = r"(~/[^\s\S]/)"
"""For use under `~`. llguidance sees at once that nothing is left, which with `ANY_TEXT` takes it
a search that can use up a mask's budget."""

# Without a bound, a model that may not write what it wants tends to write spaces for ever.
_JSON_STYLE = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}


def library_path() -> str:
    """llguidance's extension module, which also exports its C interface."""
    return str(_llguidance()._lib.__file__)


def grammar(rules: Mapping[str, str]) -> str:
    """It begins at the rule named `start`."""
    source = "".join(f"{name}: {expression}\n" for name, expression in rules.items())
    grammar_limits.check_source(source)
    if "\0" in source:
        raise BadInput("a grammar cannot hold a NUL character; write it as \\x00")
    return source


def whole_answer(params: StructuredOutputsParams) -> str:
    return grammar({"start": answer(params)})


def answer(params: StructuredOutputsParams) -> str:
    if params.regex is not None:
        grammar_limits.check_regex(params.regex)
        return regex(params.regex)
    if params.choice is not None:
        grammar_limits.check_source("|".join(params.choice))  # Before the slow part.
        return f"/{'|'.join(map(_escaped, params.choice))}/"
    schema = params.json if isinstance(params.json, Mapping) else {"type": "object"}
    return json_value(fit_schema(schema, strict=True).schema)


def regex(source: str) -> str:
    """`source` is in the syntax of Rust's `regex` crate, but `\\d` is 0 to 9."""
    if (len(source) - len(source.rstrip("\\"))) % 2:  # llguidance would drop it.
        raise BadInput("the regex ends in a lone backslash; double it, or leave it out")
    return f"/{_llguidance().regex_to_lark(source, use_ascii='d')}/"


def json_value(schema: Mapping[str, Any]) -> str:
    """`schema` must have come from `fit_schema`."""
    return f"%json {grammar_limits.checked_text({'x-guidance': _JSON_STYLE, **schema})}"


def text_without(word: str) -> str:
    """Only a terminal, whose name is in capitals, may hold this."""
    return f"{ANY_TEXT} & ~({ANY_BYTES} {literal(word)} {ANY_BYTES})"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def token(id_: int) -> str:
    return f"<[{id_}]>"


def _llguidance() -> ModuleType:
    """Imported on first use, which most programs never reach."""
    return importlib.import_module("llguidance")


def _escaped(text: str) -> str:
    return "".join(letter if letter.isalnum() else f"\\x{{{ord(letter):x}}}" for letter in text)
