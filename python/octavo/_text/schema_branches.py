"""A JSON schema as alternatives, for writing the grammar of values that are not in JSON."""

import json
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from octavo._checks import BadInput
from octavo._text.schema_facts import ALL_KINDS, Schema, kind_of, own_kinds, resolve

Schemas = tuple[Any, ...]
"""A value must satisfy them all."""

_SIMPLE_VALUES = {"null": (None,), "boolean": (True, False)}
_SHAPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum", "required", "prefixItems"), (list,)),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), (int, float)),
    **dict.fromkeys(("$ref", "pattern", "format"), (str,)),
    **{"properties": (dict,), "type": (str, list)},
}
_LEFT_BEHIND = frozenset({"$defs", "definitions", "$id", "$schema", "title", "description"})
_HOLD_SCHEMAS = frozenset(
    {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf"}
)
_HOLD_ANY = _HOLD_SCHEMAS | {"properties", "patternProperties"}


@dataclass(frozen=True)
class _AnyOf:
    options: list[Any]


@dataclass(frozen=True)
class Branch:
    """One way to satisfy a schema: by the own keywords of all these nodes, and no others'."""

    nodes: tuple[Schema, ...] = ()
    kinds: frozenset[str] = ALL_KINDS

    def all(self, keyword: str) -> list[Any]:
        return [node[keyword] for node in self.nodes if keyword in node]

    def values(self, kind: str) -> Sequence[Any] | None:
        """Those of a kind that it allows, if they are listed or few."""
        lists = [[value] for value in self.all("const")] + self.all("enum")
        if kind not in self.kinds or not lists:
            return _SIMPLE_VALUES.get(kind) if kind in self.kinds else ()
        first, *others = (
            {json.dumps(v, sort_keys=True): v for v in each if kind_of(v) == kind} for each in lists
        )
        return [value for key, value in first.items() if all(key in each for each in others)]

    def of_member(self, name: str | None) -> Schemas:
        """For an object's value. None stands for any name that no node lists."""
        return tuple(
            node.get("properties", {}).get(name, node.get("additionalProperties", True))
            for node in self.nodes
        )

    def of_item(self, index: int) -> Schemas:
        layouts = map(item_layout, self.nodes)
        return tuple(first[index] if index < len(first) else rest for first, rest in layouts)


def item_layout(node: Schema) -> tuple[Sequence[Any], Any]:
    """The schemas of an array's first items, and that of the rest."""
    if isinstance(items := node.get("items", True), list):  # As older drafts have it.
        return items, node.get("additionalItems", True)
    return node.get("prefixItems", ()), items


def branches_of(root: Schema, schemas: Schemas, spend: Callable[[int], None]) -> list[Branch]:
    """`oneOf` is read as `anyOf`. Branches multiply, so each step is reported to `spend`."""
    found, unfinished = [], [(Branch(), schemas)]
    while unfinished:
        branch, rest = unfinished.pop()
        spend(1 + len(branch.nodes) + len(rest))
        match rest:
            case ():
                spend(sum(map(_size, branch.nodes)))
                found.append(branch)
            case (_AnyOf(options), *later):
                unfinished += [(branch, (option, *later)) for option in reversed(options)]
            case (dict(node), *later) if not any(node is seen for seen in branch.nodes):
                spend(_size(node))
                _check_shapes(node)
                if kinds := branch.kinds & own_kinds(node):
                    more = [*node.get("allOf", ())]
                    more += [target(root, node["$ref"])] if "$ref" in node else []
                    more += [_AnyOf(node[key]) for key in ("anyOf", "oneOf") if key in node]
                    unfinished.append((Branch((*branch.nodes, node), kinds), (*more, *later)))
            case (True | dict(), *later):
                unfinished.append((branch, tuple(later)))
            case (other, *_) if other is not False:
                raise BadInput(f"its schema is malformed: {reprlib.repr(other)} is no schema")
    return found


def _size(node: Schema) -> int:
    """In steps, of the keywords that are read again for each branch."""
    own = [node[keyword] for keyword in ("const", "enum", "pattern", "required") if keyword in node]
    return len(repr(own)) // 16


def _check_shapes(node: Schema) -> None:
    for keyword in node.keys() & _SHAPES.keys():
        value = node[keyword]
        is_right = isinstance(value, _SHAPES[keyword])
        if is_right and keyword in ("type", "required"):
            is_right = all(isinstance(name, str) for name in value)
        if not is_right or (isinstance(value, int | float) and value < 0):
            raise BadInput(f"its schema is malformed: {keyword} cannot be {reprlib.repr(value)}")
    names = [name] if isinstance(name := node.get("type", []), str) else name
    if unknown := set(names) - ALL_KINDS - {"integer"}:
        raise BadInput(f"its schema is malformed: {min(unknown)[:100]!r} is no type")


def target(root: Schema, reference: str) -> object:
    if not isinstance(node := resolve(root, reference), dict | bool):
        raise BadInput(f"{reference[:200]!r} names no schema; refer to one as #/$defs/NAME")
    return node


def standalone(root: Schema, schemas: Schemas) -> Schema:
    """One schema that needs no root, since it holds whatever `schemas` refer to."""
    targets: list[object] = []
    places: dict[str, int] = {}

    def copy(value: Any, is_schema: bool = True) -> Any:
        if isinstance(value, list):
            return [copy(each) for each in value]
        if not isinstance(value, dict):
            return value
        if not is_schema:
            return {name: copy(each) for name, each in value.items()}
        node = {k: v for k, v in value.items() if k not in _LEFT_BEHIND}
        node |= {k: copy(v, k in _HOLD_SCHEMAS) for k, v in node.items() if k in _HOLD_ANY}
        if isinstance(reference := node.get("$ref"), str):
            if reference not in places:
                places[reference] = len(targets)
                targets.append(target(root, reference))
            node["$ref"] = f"#/$defs/{places[reference]}"
        return node

    whole: Schema = {"allOf": copy([True, *schemas])}
    # Copying a target can add more of them.
    definitions = {str(place): copy(each) for place, each in enumerate(targets)}
    return {**whole, "$defs": definitions} if definitions else whole
