"""Rewriting a JSON schema into one that llguidance enforces exactly."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from octavo._checks import BadInput
from octavo._text import grammar_limits, schema_patterns
from octavo._text.schema_facts import Schema, are_exclusive, facts_of, resolve
from octavo._text.schema_formats import KNOWN_FORMATS, spell_out_format
from octavo._text.schema_numbers import check_constants, fit_bounds

_UNSUPPORTED = frozenset(
    {
        *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems"),
        *("dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
        *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
    }
)


class Fitted(NamedTuple):
    schema: Schema
    unenforced: list[str]
    """The keywords that had to be left out."""


def fit_schema(schema: Mapping[str, Any], *, strict: bool) -> Fitted:
    """If `strict`, what cannot be enforced is refused."""
    root = json.loads(grammar_limits.checked_text(schema))
    # Renaming `oneOf` would break a reference that passes through it.
    may_rename = "/oneOf/" not in json.dumps(root)
    unenforced: set[str] = set()
    name_patterns = schema_patterns.NamePatterns()
    unseen, seen = [root], set()
    while unseen:
        node = unseen.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        check_constants(node)
        _spell_out_names(node, root)
        _also(node, spell_out_format(node))
        _drop_what_says_nothing(node)
        for keyword in list(_beyond_reach(node)):
            unenforced.add(keyword)
            del node[keyword]
        if name_patterns.are_refused(node.get("patternProperties")):
            unenforced.add("patternProperties")
            del node["patternProperties"]
            node.pop("additionalProperties", None)  # It would now cover the names that they match.
        fit_bounds(node)
        if may_rename and isinstance(branches := node.get("oneOf"), list):
            # llguidance proves some others exclusive itself, and refuses the rest.
            is_exclusive = are_exclusive([facts_of(root, each) for each in branches], root)
            if is_exclusive or not strict:
                _also(node, {"anyOf": node.pop("oneOf")})
                unenforced.update(() if is_exclusive else ["oneOf"])
        unseen += _children(node, root)
    if strict and unenforced:
        names = ", ".join(f'"{keyword}"' for keyword in sorted(unenforced))
        why = "; look-around and back-references are not supported" * ("pattern" in unenforced)
        raise BadInput(f"the schema's {names} cannot be enforced{why}; leave that out")
    return Fitted(root, sorted(unenforced))


def _children(node: Schema, root: Schema) -> Iterator[object]:
    for keyword in ("items", "prefixItems", "additionalItems", "additionalProperties"):
        yield from value if isinstance(value := node.get(keyword), list) else [value]
    for keyword in ("anyOf", "allOf", "oneOf"):
        yield from value if isinstance(value := node.get(keyword), list) else ()
    for keyword in ("properties", "patternProperties"):
        yield from value.values() if isinstance(value := node.get(keyword), dict) else ()
    if isinstance(reference := node.get("$ref"), str):
        target = resolve(root, reference)
        # A reference by an anchor, or from a nested root, may mean any definition.
        for keyword in ("$defs", "definitions") if target is None else ():
            yield from value.values() if isinstance(value := root.get(keyword), dict) else ()
        yield target
    if "$id" in node and node is not root and isinstance(own := node.get("$defs"), dict):
        yield from own.values()


def _also(node: Schema, more: Schema) -> None:
    if node.keys() & more.keys():
        others = node.get("allOf")
        node["allOf"] = [*(others if isinstance(others, list) else ()), more]
    else:
        node.update(more)


def _spell_out_names(node: Schema, root: Schema) -> None:
    """Rewrites `propertyNames` that allow any name, or that list a map's names."""
    match node.get("propertyNames"):
        case True:
            del node["propertyNames"]
        case dict(names) if names.keys() <= {"type", "title", "description"}:
            del node["propertyNames"]
        case dict(names) if not node.keys() & {"properties", "patternProperties"}:
            if (listed := facts_of(root, names).values) is not None:
                values = node.get("additionalProperties", True)
                keys = sorted(name for name in listed if isinstance(name, str))
                node["properties"] = dict.fromkeys(keys, values)
                node["additionalProperties"] = False
                del node["propertyNames"]


def _drop_what_says_nothing(node: Schema) -> None:
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if isinstance(length := node.get("maxLength"), int) and length >= 2**32:
        del node["maxLength"]  # No answer is so long.


def _beyond_reach(node: Schema) -> Iterator[str]:
    """The keywords of `node` that cannot be enforced."""
    yield from _UNSUPPORTED & node.keys()
    if isinstance(name := node.get("format"), str) and name not in KNOWN_FORMATS:
        yield "format"
    if isinstance(regex := node.get("pattern"), str) and schema_patterns.looks_around(regex):
        yield "pattern"
    for keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        if isinstance(bound := node.get(keyword), int | float) and abs(bound) > 2**63:
            yield keyword
    match node:
        case {"additionalProperties": False} if _counts_to_one(node):
            pass
        case {"properties": dict(listed)} if listed.keys() - _required(node):
            yield from node.keys() & {"minProperties", "maxProperties"}


def _counts_to_one(node: Schema) -> bool:
    return all(node.get(keyword, 1) in (0, 1) for keyword in ("minProperties", "maxProperties"))


def _required(node: Schema) -> set[str]:
    return set(map(str, names)) if isinstance(names := node.get("required"), list) else set()
