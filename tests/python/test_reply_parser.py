"""Thoughts, text and calls in JSON that are given whole, however a model's text is cut."""

import itertools
import json

import pytest

pytest.importorskip("msgspec")
pytest.importorskip("hypothesis")

from hypothesis import given, settings
from hypothesis import strategies as st

from octavo._reply.events import Arguments, CallBegun, Reasoning, Text
from octavo._reply.layout import Layout
from octavo._reply.parser import ReplyParser
from octavo._reply.syntaxes.hermes import Hermes
from octavo._reply.syntaxes.llama3_json import Llama3Json
from octavo._reply.syntaxes.tagged import Tagged
from octavo._reply.syntaxes.thoughts import Qwen3Thoughts
from octavo._text.thoughts import Thinking

CALL_FORMATS = {"hermes": Hermes, "llama3_json": Llama3Json}
F = '{"name": "f", "arguments": {"a": 1}}'
G = '{"name": "g", "parameters": {"s": "}</tool_call>\\"{"}}'
CALL_F, CALL_G = ("f", '{"a": 1}'), ("g", '{"s": "}</tool_call>\\"{"}')


def layout(name, thinking=Thinking.MAY_BEGIN):
    functions = {"f": None, "g": None} if name else {}
    thoughts = Qwen3Thoughts({"<think>": 0, "</think>": 1})
    syntax = Tagged(CALL_FORMATS[name or "hermes"]({}), thoughts)
    return Layout(syntax=syntax, thinking=thinking, functions=functions, whole_calls=True)


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def parse(layout, pieces):
    parser = ReplyParser(layout)
    events = [e for i, p in enumerate(pieces, 1) for e in parser.feed(p, is_last=i == len(pieces))]
    names = [event.name for event in events if isinstance(event, CallBegun)]
    arguments = [event.text for event in events if isinstance(event, Arguments)]
    return joined(events, Reasoning), joined(events, Text), list(zip(names, arguments, strict=True))


def joined(events, kind):
    return "".join(event.text for event in events if isinstance(event, kind))


def parse_every_way(layout, text, cuts=()):
    """Whole, in two at every boundary, letter by letter, and at `cuts`."""
    whole = parse(layout, [text])
    for cut in range(len(text) + 1):
        assert parse(layout, [text[:cut], text[cut:]]) == whole
    assert parse(layout, [*text, ""]) == whole
    edges = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    assert parse(layout, [text[start:end] for start, end in itertools.pairwise(edges)]) == whole
    return whole


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (None, "<think>\nhm\n</think>\n\n yes", ("hm", " yes", [])),
        (None, "<think>cut sho", ("cut sho", "", [])),
        (None, f"<think>{tagged(F)}</think>{tagged(F)}", (tagged(F), tagged(F), [])),
        ("hermes", f"<think>{tagged(G)}</think>\n\n{tagged(F)}", (tagged(G), "", [CALL_F])),
        ("hermes", f"<think>hm\n{tagged(F)}\n{tagged(G)}", ("hm", "", [CALL_F, CALL_G])),
        ("hermes", f"<think><tool_call>? {tagged(F)} so", ("<tool_call>?  so", "", [CALL_F])),
        ("hermes", f"Wait.\n{tagged(F)}\n{tagged(G)}\n", ("", "Wait.", [CALL_F, CALL_G])),
        ("hermes", f"a{tagged(F)} b", ("", "a b", [CALL_F])),
        ("hermes", f"<tool_call>{F}", ("", "", [CALL_F])),
        ("hermes", tagged('{"name": "f"}'), ("", "", [("f", "{}")])),
        ("hermes", tagged("{oops") + tagged(F), ("", tagged("{oops"), [CALL_F])),
        ("llama3_json", f"<|python_tag|>{F}; {G}\n", ("", "", [CALL_F, CALL_G])),
        ("llama3_json", f" {G} Done.", ("", " Done.", [CALL_G])),
    ],
)
def test_parts_are_found(name, text, expected):
    assert parse_every_way(layout(name), text) == expected


def test_the_prompt_decides_whether_there_is_a_thought():
    assert parse_every_way(layout(None, Thinking.HAS_BEGUN), "a</think>b") == ("a", "b", [])
    text = "<think>a</think>b"
    assert parse_every_way(layout("hermes", Thinking.OFF), text) == ("", text, [])


@pytest.mark.parametrize("name", CALL_FORMATS)
@pytest.mark.parametrize(
    "text",
    [
        F[:-1],
        '{"name": "unknown", "arguments": {}}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "arguments": {"a": NaN}}',
        '{"name": "f", "age": 3}',
        '{"name": "f", "arguments": {}, "parameters": {"a": 1}}',
        '{"name": "f", "arguments": {"a": "\\',
        f"Call {F}",
        " <thin",
        "",
    ],
)
def test_what_is_no_call_is_content_to_the_letter(name, text):
    for whole in (text, f"a\n{tagged(text)}\n", f"<tool_call>{text}"):
        assert parse_every_way(layout(name), whole) == ("", whole, [])


def test_a_call_nested_too_deeply_is_content():
    text = tagged('{"name": "f", "arguments": {"a": ' + "[" * 10**5 + "]" * 10**5 + "}}")
    assert parse(layout("hermes"), [text]) == ("", text, [])


def test_text_is_held_back_only_while_it_may_be_a_marker():
    parser = ReplyParser(layout("hermes"))
    pieces = ["Hi", " <", "b>\n", "<tool", "s"]
    sent = [joined(parser.feed(piece, is_last=False), Text) for piece in pieces]
    assert sent == ["Hi", " ", "<b>", "", "\n<tools"]


MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"]
SCRAPS = [*MARKERS, *(m[:4] for m in MARKERS), F, G, F[:20], tagged(F), *'{}"\\\n ;<x🙂']
LAYOUTS = st.builds(layout, st.sampled_from([None, *CALL_FORMATS]), st.sampled_from(Thinking))
CUTS = st.lists(st.integers(0, 1000), max_size=12)


@settings(max_examples=500, deadline=None, derandomize=True, database=None)
@given(LAYOUTS, st.lists(st.sampled_from(SCRAPS), max_size=12).map("".join), CUTS)
def test_deltas_join_to_the_whole_and_nothing_is_lost(layout, text, cuts):
    reasoning, content, calls = parse_every_way(layout, text, cuts)
    kept = reasoning + content + "".join(arguments for _, arguments in calls)
    assert [kept.count(letter) for letter in "x🙂1\\"] == [
        text.count(letter) for letter in "x🙂1\\"
    ]
    if not calls and layout.thinking is Thinking.OFF:
        assert content == text


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=5) | st.sampled_from(SCRAPS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)
CALLS = st.lists(
    st.tuples(st.sampled_from("fg"), JSON.map(lambda v: json.dumps({"v": v}, ensure_ascii=False))),
    max_size=3,
)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(list(CALL_FORMATS)), st.text(max_size=8), CALLS, CUTS)
def test_what_a_model_meant_is_what_comes_out(name, thought, calls, cuts):
    key, separator = ("arguments", "\n") if name == "hermes" else ("parameters", "; ")
    written = [f'{{"name": "{function}", "{key}": {arguments}}}' for function, arguments in calls]
    reply = separator.join(map(tagged, written) if name == "hermes" else written)
    text = f"<think>\n{thought}\n</think>\n\n{reply}"
    assert parse_every_way(layout(name), text, cuts) == (thought, "", calls)
