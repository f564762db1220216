"""What an answer must look like."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from octavo import _checks


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Exactly one field is set. Names and meanings are vLLM's."""

    json: str | Mapping[str, Any] | None = None
    """A JSON schema, or its text."""
    regex: str | None = None
    """The whole answer matches it."""
    choice: Sequence[str] | None = None
    """The answer is one of these."""
    json_object: bool | None = None
    """The answer is any JSON object."""

    def __post_init__(self) -> None:
        if self.json_object is not None:
            self.json_object = _checks.flag("json_object", self.json_object) or None
        names = [field.name for field in fields(self)]
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            _checks.reject("structured_outputs", f"exactly one of {', '.join(names)}", given)
        if self.json is not None:
            self.json = _checked_schema(self.json)
        if self.regex is not None and not _is_text(self.regex):
            _checks.reject("regex", "valid Unicode, and not empty", self.regex)
        if self.choice is not None:
            self.choice = _checked_choices(self.choice)


def _checked_schema(schema: object) -> Mapping[str, Any]:
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError) as error:
            raise _checks.BadInput(f"the schema is not valid JSON: {error}") from None
    if not isinstance(schema, Mapping):
        _checks.reject("json", "a JSON schema, as a dict or a string", schema)
    return schema


def _checked_choices(choices: object) -> list[str]:
    listed = list(choices) if isinstance(choices, list | tuple) else []
    if not listed or not all(map(_is_text, listed)):
        _checks.reject("choice", "a list of one or more strings, none of them empty", choices)
    return listed


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value != "" and not re.search("[\ud800-\udfff]", value)
