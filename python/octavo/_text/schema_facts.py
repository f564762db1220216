"""What is certain of every value that a JSON schema allows: enough to tell branches apart."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_KINDS = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
ALL_KINDS = frozenset({*_KINDS.values(), "number"})
_MAX_HOPS = 8


@dataclass
class Facts:
    kinds: frozenset[str] = ALL_KINDS
    values: frozenset[Hashable] | None = None
    """None if they are not listed."""
    required: dict[str, object] = field(default_factory=dict)
    """The schemas of the properties that an object must have."""


def resolve(root: Schema, reference: str) -> object:
    """What a JSON pointer such as `#/$defs/a` names, or None."""
    start, *steps = unquote(reference).split("/")
    node: object = root if start == "#" else None
    for step in steps:
        if isinstance(node, list) and step.isdecimal() and len(step) < 9:
            node = node[int(step)] if int(step) < len(node) else None
        else:
            name = step.replace("~1", "/").replace("~0", "~")
            node = node.get(name) if isinstance(node, dict) else None
    return node


def kind_of(value: object) -> str:
    """Its JSON type, with integers among the numbers."""
    return _KINDS.get(type(value), "number")


def own_kinds(node: Schema) -> frozenset[str]:
    """Those that its `type`, `const` and `enum` allow."""
    kinds = ALL_KINDS
    if "type" in node:
        names = node["type"] if isinstance(node["type"], list) else [node["type"]]
        kinds &= {"number" if name == "integer" else str(name) for name in names}
    listed = [node["const"]] if "const" in node else node.get("enum")
    return kinds & set(map(kind_of, listed)) if isinstance(listed, list) else kinds


def facts_of(root: Schema, node: Any) -> Facts:
    facts = Facts()
    for _ in range(_MAX_HOPS):
        if not isinstance(node, dict):
            break
        _learn(facts, node)
        node = resolve(root, node["$ref"]) if isinstance(node.get("$ref"), str) else None
    return facts


def are_exclusive(branches: Sequence[Facts], root: Schema) -> bool:
    """Whether their types, their values or a tag that objects must have prove it."""
    for kind in ALL_KINDS:
        rivals = [branch for branch in branches if kind in branch.kinds]
        if len(rivals) < 2 or _differ(rivals):
            continue
        tags = [tag for tag in rivals[0].required if all(tag in each.required for each in rivals)]
        tagged = ([facts_of(root, each.required[tag]) for each in rivals] for tag in tags)
        if kind != "object" or not any(map(_differ, tagged)):
            return False
    return True


def _differ(branches: Sequence[Facts]) -> bool:
    values = [value for branch in branches for value in branch.values or ()]
    return all(branch.values is not None for branch in branches) and len({*values}) == len(values)


def _learn(facts: Facts, node: Schema) -> None:
    facts.kinds &= own_kinds(node)
    listed = [node["const"]] if "const" in node else node.get("enum")
    if isinstance(listed, list) and not any(isinstance(value, dict | list) for value in listed):
        values = frozenset((v,) if isinstance(v, bool) else v for v in listed)  # True == 1
        facts.values = values if facts.values is None else facts.values & values
    match node:
        case {"properties": dict(properties), "required": list(required)}:
            facts.required |= {
                name: properties[name] for name in map(str, required) if name in properties
            }
