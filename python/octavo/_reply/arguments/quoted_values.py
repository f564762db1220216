"""The grammar of Gemma's values: JSON, but with bare keys, and strings between two markers."""

import json

from octavo._reply.arguments.tool_grammar import MemberForm, ToolGrammar, exactly
from octavo._reply.rules import either
from octavo._text import lark
from octavo._text.schema_branches import Branch, Schemas, item_layout
from octavo._text.schema_strings import strings_of

_KEY = r"""[^\s:,}"']([^:,}]*[^\s:,}])?"""
_OF_NUMBERS = (
    *("type", "const", "enum", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)


class QuotedValues:
    """For one tool. The template sorts keys, so the model has learnt to."""

    def __init__(self, tool: ToolGrammar, quote: str) -> None:
        self.form = MemberForm(_KEY, self._member, separator=",", is_sorted=True)
        self._tool, self._quote = tool, quote
        self._known: dict[frozenset[int], tuple[Schemas, str | None]] = {}
        """By the schemas' identities, which last only while they are held."""

    def _member(self, _: ToolGrammar, key: str, __: str | None, schemas: Schemas) -> str | None:
        value = self._value(schemas)
        return value and f'{key} ":" {value}'

    def _value(self, schemas: Schemas) -> str | None:
        identity = frozenset(id(schema) for schema in schemas if schema is not True)
        if identity not in self._known:
            name = self._tool.rules.reserve()
            self._known[identity] = schemas, name
            if options := either(map(self._of_branch, self._tool.branches(schemas))):
                self._tool.rules.define(name, options)
            else:
                self._known[identity] = schemas, None
        return self._known[identity][1]

    def _of_branch(self, branch: Branch) -> str | None:
        tool = self._tool
        constants = [*(branch.values("boolean") or ()), *(branch.values("null") or ())]
        options: list[str | None] = [lark.literal(json.dumps(value)) for value in constants]
        if strings := strings_of(branch, tool.leave_out):
            options.append(f"{self._quote} {tool.rules.terminal(strings)} {self._quote}")
        if "number" in branch.kinds:
            own = ({k: node[k] for k in _OF_NUMBERS if k in node} for node in branch.nodes)
            options.append(tool.json(tuple(filter(None, own)), frozenset({"number"})))
        if members := tool.members(branch, self.form):
            options.append(f'"{{" {members} "}}"')
        listed = branch.values("array")
        arrays = (
            [branch] if listed is None else [Branch((*branch.nodes, exactly(v))) for v in listed]
        )
        options += [f'"[" {items} "]"' for each in arrays if (items := self._items(each))]
        return either(options)

    def _items(self, branch: Branch) -> str | None:
        """From the last place that has a schema of its own back to the first."""
        least = int(max(branch.all("minItems"), default=0))
        most = min(map(int, branch.all("maxItems")), default=None)
        places = max([1, *(len(item_layout(node)[0]) for node in branch.nodes)])
        places = places if most is None else min(places, most)
        if most is not None and most < least:
            return None
        self._tool.rules.spend(places * len(branch.nodes))
        later: str | None = '""' if least <= places else None
        if most != places and (item := self._value(branch.of_item(places))):
            limit = "" if most is None else most - places
            later = f'("," {item}){{{max(least - places, 0)},{limit}}}'
        for place in reversed(range(places)):
            item, comma = self._value(branch.of_item(place)), '","' * (place > 0)
            with_it = item and later and f"{comma} {item} {self._tool.rules.rule(later)}"
            later = either([with_it, '""' if place >= least else None])
        return later
