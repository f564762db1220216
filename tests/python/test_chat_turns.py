"""Conversations as coding agents send them, under templates with strict rules."""

import pytest
from syntaxes import speaker_of
from templates import LIKE_MISTRAL, LIKE_QWEN

from octavo._text.chat import ChatOptions

EACH = """{% for m in messages %}RULE[{{ m.role }}]{{ m.content }}
{%- for c in m.tool_calls %}({{ c.function.name }}){% endfor %}{% endfor %}"""
CALL = {
    "role": "assistant",
    "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": {}}}],
}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "r"}


def said(role, content):
    return {"role": role, "content": content}


AGENT = [
    *(said("system", "s1"), said("developer", "s2"), said("user", "u1"), said("system", "s3")),
    *(CALL, RESULT, said("system", "s4")),
]


def render(messages, template, **options):
    chats = speaker_of("hermes").tokenizer.chat_template
    return chats.render(messages, ChatOptions(template, **options))


def refusing(condition):
    return EACH.replace("RULE", "{{ raise_exception('No') if " + condition + " }}")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (refusing("false"), "[system]s1[system]s2[user]u1[system]s3CALL[system]s4"),
        (
            refusing("m.role == 'system' and not loop.first"),
            "[system]s1\n\ns2[user]u1[user]s3CALL[user]s4",
        ),
        (
            EACH.replace(
                "RULE", "{% if m.role == 'system' and loop.index0 %}{% continue %}{% endif %}"
            ),
            "[system]s1\n\ns2[user]u1[user]s3CALL[user]s4",
        ),
        (
            refusing("m.role == 'system' and not loop.first and loop.previtem.role == 'tool'"),
            "[system]s1[system]s2[user]u1[system]s3CALL[user]s4",
        ),
    ],
)
def test_a_system_message_stays_in_its_place_and_keeps_its_role_if_it_can(template, expected):
    assert render(AGENT, template) == expected.replace("CALL", "[assistant](f)[tool]r")


def test_a_later_system_message_is_left_alone_in_a_conversation_that_the_template_takes():
    template = refusing("m.role == 'assistant' and loop.previtem.role == 'system'")
    messages = [said("user", "u1"), said("system", "s"), said("user", "u2")]
    assert render(messages, template) == "[user]u1[system]s[user]u2"
    messages.insert(2, said("assistant", "a"))
    assert render(messages, template) == "[user]u1[user]s[assistant]a[user]u2"


def test_turns_are_made_to_alternate_where_they_must():
    prompt = render(AGENT, LIKE_MISTRAL)
    assert prompt.count("[ask]") == 2 and "[ask]u1\n\ns3[/ask]" in prompt
    assert prompt.index("]r") < prompt.index("[ask]s1\n\ns2\n\ns4[/ask]")
    assert render(AGENT, LIKE_QWEN).count("<s>assistant") == 2  # The call, and the reply to come.


def test_text_goes_before_its_call_where_a_template_would_show_it_after_the_result():
    template = """{% for m in messages if m.role != "tool" %}{% for c in m.tool_calls %}
({{ c.function.name }}){{ messages | selectattr("role", "eq", "tool") | join(attribute="content") }}
{%- endfor %}[{{ m.content }}]{% endfor %}"""
    messages = [said("user", "u"), CALL | {"content": "First."}, RESULT]
    assert render(messages, template) == "[u][First.](f)r[]"


def test_a_thought_is_given_as_a_part_to_a_template_that_reads_only_those():
    template = """{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}
{% for p in m.content %}{{ "~" ~ p.thinking ~ "~" if p.type == "thinking" else p.text }}{% endfor %}
{% endif %}{% for c in m.tool_calls %}({{ c.function.name }}){% endfor %}{% endfor %}"""
    messages = [said("user", "u"), CALL | {"content": "So.", "reasoning": "hm"}, RESULT]
    assert render(messages, template) == "u~hm~So.(f)r"


def test_a_tool_gets_a_blank_description_only_if_the_template_needs_one():
    tools = [{"type": "function", "function": {"name": "f"}}]
    template = "{{ '// ' + tools[0].function.description }}{{ messages[0].content }}"
    assert render([said("user", "u")], template, tools=tools) == "// u"
    assert "description" not in render([said("user", "u")], LIKE_QWEN, tools=tools)
