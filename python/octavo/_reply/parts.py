"""The parts that one reply may hold, whatever its model's syntax."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from octavo._text.prefixes import Prefixes
from octavo._text.schema_facts import Schema
from octavo._text.schema_kinds import ArgumentKinds
from octavo._text.thoughts import Thinking


@dataclass(frozen=True, kw_only=True)
class Parts:
    thinking: Thinking = Thinking.OFF
    functions: Mapping[str, Schema | None] = field(default_factory=dict)
    """Those that may be called, by name, each with the schema that it is held to, if any."""
    kinds: Mapping[str, ArgumentKinds] = field(default_factory=dict)
    """By function, whether or not it is held to its schema."""
    must_call: bool = False
    many_calls: bool = True
    whole_calls: bool = False
    """Whether a call in JSON is held back until it is known to be well formed."""

    @functools.cached_property
    def names(self) -> Prefixes:
        return Prefixes(self.functions)

    def is_plain(self) -> bool:
        """Whether the reply is all text, and needs no parser."""
        return self.thinking is Thinking.OFF and not self.functions

    def restricts_calls(self) -> bool:
        has_schema = any(schema is not None for schema in self.functions.values())
        return bool(self.functions) and (self.must_call or has_schema or not self.many_calls)
