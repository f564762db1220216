"""The pieces of one tool's grammar, for syntaxes whose arguments are not one JSON object."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from octavo._checks import BadInput
from octavo._reply.parts import Parts
from octavo._reply.rules import Rules, either
from octavo._reply.tools import BadTools
from octavo._text import lark
from octavo._text.schema_branches import Branch, Schemas, branches_of, standalone
from octavo._text.schema_facts import ALL_KINDS
from octavo._text.schema_strings import strings_of

_BEYOND_REACH = ("patternProperties", "minProperties", "maxProperties")
_NARROW_STRINGS = ("const", "enum", "minLength", "maxLength", "pattern", "format", "oneOf")


@dataclass(frozen=True)
class MemberForm:
    """How a syntax writes an object's members."""

    key: str
    """A regex for the keys that it can write."""
    member: Callable[["ToolGrammar", str, str | None, Schemas], str | None]
    """From a key's expression, the key if it is listed, and its value's schemas."""
    separator: str = ""
    is_sorted: bool = False


class ToolGrammar:
    """Its methods return expressions in Lark, or None where the schema allows no value."""

    def __init__(self, rules: Rules, parts: Parts, name: str) -> None:
        self.rules = rules
        self.kinds = parts.kinds[name]
        self.root = parts.functions[name] or {}
        self._name = name

    def arguments(self, form: MemberForm) -> str:
        """The members of the tool's own object."""
        try:
            members = either(self.members(each, form) for each in self.branches((self.root,)))
            if members is None:
                raise BadInput("no arguments can satisfy its schema")
        except RecursionError:
            raise self._refusal("its schema is nested too deeply") from None
        except BadInput as error:
            raise self._refusal(str(error)) from None
        return self.rules.rule(members)

    def branches(self, schemas: Schemas, kinds: frozenset[str] = ALL_KINDS) -> list[Branch]:
        """Those that allow one of `kinds`, for values whose grammar is not left to llguidance."""
        branches = [b for b in branches_of(self.root, schemas, self.rules.spend) if b.kinds & kinds]
        if any(branch.all("oneOf") for branch in branches):
            self.leave_out("oneOf")
        return branches

    def leave_out(self, keyword: str) -> None:
        self.rules.unenforced.setdefault(self._name, set()).add(keyword)

    def json(self, schemas: Schemas, kinds: frozenset[str] = ALL_KINDS) -> str | None:
        """Its values of these kinds, in JSON."""
        branches = branches_of(self.root, schemas, self.rules.spend)
        if not any(branch.kinds & kinds for branch in branches):
            return None
        schema = standalone(self.root, (*schemas, {"type": sorted(kinds)}))
        text = lark.json_value(schema)
        self.rules.spend(len(text) // 16)
        return self.rules.rule(text)

    def strings(self, schemas: Schemas) -> str | None:
        """For a terminal."""
        branches = self.branches(schemas, frozenset({"string"}))
        return either(strings_of(branch, self.leave_out) for branch in branches)

    def allows_any_string(self, schemas: Schemas) -> bool:
        return any(
            "string" in branch.kinds and not any(map(branch.all, _NARROW_STRINGS))
            for branch in branches_of(self.root, schemas, self.rules.spend)
        )

    def python_constants(self, schemas: Schemas) -> Iterator[str]:
        for branch in branches_of(self.root, schemas, self.rules.spend):
            if not branch.all("oneOf"):
                values = [*(branch.values("boolean") or ()), *(branch.values("null") or ())]
                yield from (lark.literal(repr(value)) for value in values)

    def members(self, branch: Branch, form: MemberForm) -> str | None:
        """Listed properties come in order. Others follow only if the schema asks for them."""
        if (listed := branch.values("object")) is None:
            return self._members(branch, form)
        return either(self._members(Branch((*branch.nodes, exactly(v))), form) for v in listed)

    def _members(self, branch: Branch, form: MemberForm) -> str | None:
        for keyword in filter(branch.all, _BEYOND_REACH):
            self.leave_out(keyword)
        required = dict.fromkeys(name for names in branch.all("required") for name in names)
        keys = [*({name: None for each in branch.all("properties") for name in each} | required)]
        self.rules.spend(len(keys) * len(branch.nodes))
        members = []
        for key in sorted(keys, key=str.lower) if form.is_sorted else keys:
            if not re.fullmatch(form.key, key):
                raise BadInput(f"this model's syntax cannot write the key {key[:100]!r}; rename it")
            if member := form.member(self, lark.literal(key), key, branch.of_member(key)):
                members.append((member, key in required))
            elif key in required:
                return None
        other = None
        if not keys or branch.all("additionalProperties"):
            unlisted = f" & ~{either(map(lark.literal, keys))}" if keys else ""
            key = self.rules.terminal(lark.regex(form.key) + unlisted)
            other = form.member(self, key, None, branch.of_member(None))
        return self._in_order(members, other, lark.literal(form.separator) * bool(form.separator))

    def _in_order(self, members: Iterable[tuple[str, bool]], other: str | None, comma: str) -> str:
        """From the last member back: what may come if one has come before, and if none has."""
        later = f"({comma} {other})*" if other else '""'
        first = f"({other} {later})?" if other else '""'
        for member, is_required in reversed([*members]):
            later = self.rules.rule(later)
            with_it = f"{member} {later}"
            first = with_it if is_required else f"{with_it} | {self.rules.rule(first)}"
            later = f"({comma} {member}){'' if is_required else '?'} {later}"
        return self.rules.rule(first)

    def _refusal(self, reason: str) -> BadTools:
        return BadTools(f"the tool {self._name[:100]!r}: {reason}")


def exactly(value: object) -> dict[str, object]:
    """The schema of one object or array, in terms of its members or items."""
    if isinstance(value, dict):
        properties = {key: {"const": each} for key, each in value.items()}
        return {"properties": properties, "required": [*value], "additionalProperties": False}
    assert isinstance(value, list)
    items = [{"const": each} for each in value]
    return {"prefixItems": items, "items": False, "minItems": len(items)}
