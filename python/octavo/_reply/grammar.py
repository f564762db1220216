"""The grammar of a whole reply."""

from octavo._reply.layout import Layout, write_call_rules
from octavo._reply.rules import Rules
from octavo._structured import StructuredOutputsParams
from octavo._text import lark


def reply_grammar(layout: Layout, content: StructuredOutputsParams | None) -> str | None:
    """In Lark, or None if the model may write what it likes."""
    if content is None and not layout.restricts_calls():
        return None
    rules = Rules((layout.call_rules or write_call_rules(layout)).named)
    has_content = content is not None and not layout.must_call
    if content is not None and has_content:
        rules.define("content", lark.answer(content))
    rules.define("start", layout.syntax.reply_rule(rules, layout, has_content=has_content))
    return lark.grammar(rules.named)
