"""What models write that their templates do not: other spellings, slips, and typed values."""

import json

import pytest
from syntaxes import Reply, speaker_of
from templates import LIKE_SMOLLM

from octavo._reply.syntaxes import AUTO, choose_syntaxes
from octavo._reply.tools import Tool

PLAIN = [Tool("f")]


def read(name, text, tools=PLAIN, **options):
    speaker = speaker_of(name)
    return speaker.read(speaker.layout(tools, **options), text)


def whole(*arguments):
    return tuple(("f", text, True) for text in arguments)


STRING, INTEGER, NULL = ({"type": kind} for kind in ("string", "integer", "null"))


@pytest.mark.parametrize("name", ["qwen3_coder", "glm47"])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "12", "12"),
        (STRING, " null\n", " null\n"),
        (STRING, '{"a": 1}', '{"a": 1}'),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/text"}, "true", "true"),
        ({"allOf": [{"type": ["string", "number"]}, STRING]}, "1", "1"),
        (INTEGER, " 123456789012345678901 ", 123456789012345678901),
        (INTEGER, "twelve", "twelve"),
        (INTEGER, "012", "012"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, "['a', None, (1, 2),]", ["a", None, [1, 2]]),
        ({"anyOf": [STRING, NULL]}, "null", None),
        ({"anyOf": [STRING, NULL]}, "nullify", "nullify"),
        ({"anyOf": [STRING, NULL]}, "7", "7"),
        ({"type": ["string", "array"]}, "[1] and [2]", "[1] and [2]"),
        ({"type": ["string", "array"]}, "[1]", [1]),
        ({}, "1.5", 1.5),
        ({}, '"quoted"', '"quoted"'),
        ({"type": "str"}, "a", "a"),
        ({"$ref": "#/$defs/loop"}, "1", 1),
    ],
)
def test_a_bare_value_is_typed_by_its_schema(name, schema, text, value):
    definitions = {"text": STRING, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}]}}
    tools = [Tool("f", {"properties": {"a": schema}, "$defs": definitions})]
    call = {
        "qwen3_coder": f"<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>",
        "glm47": f"f<arg_key>a</arg_key><arg_value>{text}</arg_value>",
    }[name]
    reply = read(name, f"<tool_call>{call}</tool_call>", tools)
    assert reply == Reply(calls=whole(json.dumps({"a": value})))


A = '{"a": 1}'
NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("hermes", f'<tool_call>{{"arguments": {A}, "name": "f"}}</tool_call>', ("", "", whole(A))),
        (
            "llama3_json",
            f'{{"type": "function", "name": "f", "parameters": {A}}}',
            ("", "", whole(A)),
        ),
        (
            "qwen3_coder",
            "<tool_call><function=f><parameter=a>1</parameter></function></tool_call> So.",
            ("", " So.", whole(A)),
        ),
        (
            "qwen3_coder",
            "<think>Hm.\n<tool_call>\n<function=f>\n</function>\n</tool_call>",
            ("Hm.", "", whole("{}")),
        ),
        (
            "gemma4",
            "<|channel>thought\n<|tool_call>call:f{}<tool_call|><channel|>No.",
            ("<|tool_call>call:f{}<tool_call|>", "No.", ()),
        ),
        ("gemma4", '<|tool_call>call:f{ <|"|>a<|"|> : 1 }<tool_call|>', ("", "", whole(A))),
        ("mistral", f"[TOOL_CALLS]f{A}", ("", "", whole(A))),
        ("pythonic", "<|python_tag|>[ f( a = 1 , ) , ]\n", ("", "", whole(A))),
        ("pythonic", "[f(a=1), g()]", ("", " g()]", whole(A))),
        ("pythonic", "[1] says so.", ("", "[1] says so.", ())),
        (
            "pythonic",
            r'''[f(a="""x"y""", b='\x41\u00e9\ud83d\ude42\d\'')]''',
            ("", "", whole(r'{"a": "x\"y", "b": "A\u00e9\ud83d\ude42\\d' + "'\"}")),
        ),
        ("harmony", f" to=functions.f<|channel|>commentary json<|message|>{A}", ("", "", whole(A))),
        (
            "harmony",
            f"<|channel|>analysis to=functions.f<|message|>{A}<|call|>",
            ("", "", whole(A)),
        ),
        (
            "harmony",
            f"<|channel|>commentary<|message|>So.{NEXT}<|channel|>analysis<|message|>Hm.{NEXT}"
            "<|channel|>final<|message|>Yes.<|return|>",
            ("Hm.", "So.\nYes.", ()),
        ),
        ("harmony", f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>fi", ("Hm.", "", ())),
        ("harmony", "<|channel|>final It is so.", ("", "<|channel|>final It is so.", ())),
        ("harmony", "today, with no header", ("", "today, with no header", ())),
    ],
)
def test_other_spellings_are_read(name, text, expected):
    assert read(name, text) == expected


@pytest.mark.parametrize(
    ("name", "broken", "good"),
    [
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"a": oops}}</tool_call>',
            '<tool_call>{"name": "f", "arguments": {}}</tool_call>',
        ),
        (
            "qwen3_coder",
            "<tool_call><function=f>oops</function></tool_call>",
            "<tool_call><function=f></function></tool_call>",
        ),
        ("glm47", "<tool_call>f<arg_key>a</arg_key>oops</tool_call>", "<tool_call>f</tool_call>"),
        (
            "gemma4",
            "<|tool_call>call:f{a:" + "[" * 70 + "]" * 70 + "}<tool_call|>",
            "<|tool_call>call:f{}<tool_call|>",
        ),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": ', "[TOOL_CALLS]f[ARGS]{}"),
    ],
)
def test_a_malformed_call_does_not_spoil_the_next(name, broken, good):
    reply = read(name, broken + good)
    assert [is_whole for *_, is_whole in reply.calls] == [False, True] and not reply.text


@pytest.mark.parametrize(
    ("name", "prompt", "text"),
    [
        ("glm47", "<think>", "Hm.</think>Yes."),
        ("gemma4", "<|channel>thought\n", "Hm.\n<channel|>Yes."),
        (
            "harmony",
            "<|start|>assistant<|channel|>analysis<|message|>",
            f"Hm.{NEXT}<|channel|>final<|message|>Yes.",
        ),
    ],
)
def test_a_prompt_may_open_the_thought(name, prompt, text):
    assert read(name, text, prompt=prompt) == Reply("Hm.", "Yes.")


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("A:", "Hm.\n</think>\n\nYes.", Reply("Hm.", "Yes.")),
        ("A:", "<think>\nHm.\n</think>\n\nYes.", Reply("Hm.", "Yes.")),
        ("A:", "Hm.", Reply("Hm.")),
        ("A:<think></think>", "Yes.", Reply(text="Yes.")),
    ],
)
def test_deepseek_r1_thinks_with_or_without_its_opener(prompt, text, expected):
    speaker = speaker_of("hermes", thoughts="deepseek_r1")
    assert speaker.read(speaker.layout(prompt=prompt), text) == expected


def test_auto_takes_a_template_that_only_asks_for_tags_for_hermes():
    assert (
        choose_syntaxes(speaker_of("hermes").tokenizer, LIKE_SMOLLM, AUTO, None).calls == "hermes"
    )
