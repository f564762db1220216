"""The grammar of a whole reply."""

from typing import Any

from octavo._reply.layout import Layout
from octavo._structured import StructuredOutputsParams
from octavo._text import lark
from octavo._text.thoughts import THINK_CLOSER, THINK_OPENER, Thinking

_TEXT_THAT_IS_NO_CALL = r"/[\s;]*[^{\s;](.|\n)*/"


def reply_grammar(layout: Layout, content: StructuredOutputsParams | None) -> str | None:
    """In Lark, or None if the model may write what it likes."""
    markers = layout.tokens
    if content is None and not layout.restricts_calls():
        return None

    def mark(name: str) -> str:
        return lark.token(markers[name]) if name in markers else lark.literal(name)

    thought = f'THOUGHT {mark(THINK_CLOSER)} "\\n\\n"'
    before = {
        Thinking.OFF: "",
        Thinking.MAY_BEGIN: f"({mark(THINK_OPENER)} {thought})?",
        Thinking.HAS_BEGUN: thought,
    }
    # The parser reads text, so free text must not spell out a marker in ordinary tokens.
    rules = {
        "start": f"{before[layout.thinking]} reply",
        "THOUGHT": lark.text_without(THINK_CLOSER),
    }
    if content is not None and not layout.must_call:
        rules["content"] = lark.answer(content)
    if not layout.functions:
        return lark.grammar(rules | {"reply": "content"})

    # `calls` starts after the first opener, since the text before a call may have to end in it.
    opener, closer, _, separator = layout.call_format
    call = lark.json_value(_call_schema(layout))
    if closer:
        rules |= {"opener": mark(opener), "call": f'"\\n" {call} "\\n" {mark(closer)}'}
    else:
        rules |= {"opener": f"{mark(opener)}?", "call": call}
    more = f"({lark.literal(separator)} opener call)*" if layout.many_calls else ""
    rules["calls"] = f"call {more}"

    if layout.must_call:
        rules["reply"] = "opener calls"
    elif content is not None:
        rules["reply"] = "opener calls | content"
    elif not closer:
        rules["reply"] = "opener calls | TALK"
        rules["TALK"] = f"{_TEXT_THAT_IS_NO_CALL} & {lark.text_without(opener)}"
    elif opener in markers:
        rules["reply"] = "TALK (opener calls)?"
        rules["TALK"] = lark.text_without(opener)
    else:
        rules["reply"] = f"preamble calls | {lark.ANY_TEXT}"
        rules["preamble[lazy]"] = f"{lark.ANY_TEXT} {mark(opener)}"
    return lark.grammar(rules)


def _call_schema(layout: Layout) -> dict[str, Any]:
    key = layout.call_format.arguments_key

    def call_of(index: int, name: str) -> dict[str, Any]:
        # With an id of its own, a schema's references still start from its own root. Older
        # drafts would overlook that id.
        arguments = {**(layout.functions[name] or {"type": "object"}), "$id": f"/tools/{index}"}
        arguments.pop("$schema", None)
        return {
            "type": "object",
            "properties": {"name": {"const": name}, key: arguments},
            "required": ["name", key],
            "additionalProperties": False,
        }

    return {"anyOf": [call_of(index, name) for index, name in enumerate(layout.functions)]}
