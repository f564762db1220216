"""The kinds of value that a schema allows each argument, for syntaxes that do not mark them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from octavo._text.schema_facts import ALL_KINDS, Schema, own_kinds, resolve

Kinds = frozenset[str]

_MAX_DEPTH = 32


@dataclass(frozen=True)
class ArgumentKinds:
    """They may be more than the schema allows, but never fewer."""

    listed: Mapping[str, Kinds] = field(default_factory=dict)
    others: Kinds = ALL_KINDS

    def of(self, name: str | None) -> Kinds:
        return self.others if name is None else self.listed.get(name, self.others)


def argument_kinds(root: Any) -> ArgumentKinds:
    """`root` may be malformed. The work is linear in its size."""
    if not isinstance(root, dict):
        return ArgumentKinds()
    known: dict[int, Kinds] = {}

    def kinds_of(node: object, depth: int = 0) -> Kinds:
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            return ALL_KINDS
        if id(node) not in known:
            known[id(node)] = ALL_KINDS  # For references that lead back here.
            kinds = own_kinds(node) or ALL_KINDS  # A type that JSON lacks says nothing.
            for part in _parts(root, node):
                kinds &= kinds_of(part, depth + 1)
            if options := _options(node):
                kinds &= frozenset().union(*(kinds_of(each, depth + 1) for each in options))
            known[id(node)] = kinds
        return known[id(node)]

    nodes = list(_of_the_same_value(root))
    more = [
        kinds_of(node["additionalProperties"])
        for node in nodes
        if node.get("additionalProperties", False) is not False
    ]
    listed: dict[str, Kinds] = {}
    for node in nodes:
        for name, child in each.items() if isinstance(each := node.get("properties"), dict) else ():
            listed[name] = listed.get(name, frozenset()) | kinds_of(child)
    is_simple = len(nodes) == len(more) == 1 and "patternProperties" not in root
    return ArgumentKinds(listed, more[0] if is_simple else ALL_KINDS)


def _of_the_same_value(root: Schema) -> Iterator[Schema]:
    unseen: list[object] = [root]
    seen = set()
    while unseen:
        if isinstance(node := unseen.pop(), dict) and id(node) not in seen:
            seen.add(id(node))
            unseen += _parts(root, node) + _options(node)
            yield node


def _parts(root: Schema, node: Schema) -> list[object]:
    """The schemas that a value must also satisfy."""
    parts = [*each] if isinstance(each := node.get("allOf"), list) else []
    reference = node.get("$ref")
    return [*parts, resolve(root, reference)] if isinstance(reference, str) else parts


def _options(node: Schema) -> list[object]:
    return each if isinstance(each := node.get("anyOf", node.get("oneOf")), list) else []
