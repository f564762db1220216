"""What holds for every model's syntax: replies come back as they were meant, and as they come."""

import functools
import json
import sys
import tracemalloc

import pytest
from syntaxes import ASK, FAMILIES, SPELT, Reply, events_of, message, reply_of, speaker_of, written

pytest.importorskip("hypothesis")

from hypothesis import given, settings
from hypothesis import strategies as st

from octavo._reply.events import Arguments, Text
from octavo._reply.parser import ReplyParser
from octavo._reply.syntaxes import AUTO, choose_syntaxes
from octavo._reply.tools import Tool
from octavo._text.chat import ChatOptions

every_syntax = pytest.mark.parametrize("name", FAMILIES)
repeatable = functools.partial(settings, deadline=None, derandomize=True, database=None)

TYPES = {"s": "string", "n": "number", "b": "boolean", "z": "null", "l": "array", "o": "object"}
SCHEMA = {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [Tool("f", SCHEMA), Tool("f.x-y", SCHEMA)]


TRICKY = ['"', "'", "\\", "\n", "{", "]", ",", "=", ":", ")", "<", "null", "1", " ", "</parameter>"]
STRINGS = st.lists(st.sampled_from([*TRICKY, "é", "🙂", "\x01", "a"]), max_size=5).map("".join)
NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
KEYS = st.sampled_from(["k", "a b", "é", "1"])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | STRINGS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
)
BY_KEY = {"s": STRINGS, "n": NUMBERS, "b": st.booleans(), "z": st.none()}
BY_KEY |= {"l": st.lists(VALUES, max_size=2), "o": st.dictionaries(KEYS, VALUES, max_size=2)}
CALLS = st.lists(
    st.tuples(st.sampled_from(["f", "f.x-y"]), st.fixed_dictionaries({}, optional=BY_KEY)),
    max_size=2,
)
WORDS = st.sampled_from(["", "Hm.", "a <b> [c] {d}\n\n🙂"])


@every_syntax
@repeatable(max_examples=25)
@given(WORDS, WORDS, CALLS)
def test_what_transformers_renders_is_read_back_wherever_it_is_cut(name, thought, text, calls):
    speaker = speaker_of(name)
    thought *= speaker.family.thoughts is not None
    text *= speaker.family.has_text_beside_calls or not calls
    reply = speaker.read(speaker.layout(TOOLS), written(name, thought, text, calls))
    assert reply[:2] == (thought, text)
    read = [(called, json.loads(text)) for called, text, is_whole in reply.calls if is_whole]
    assert json.dumps(read, sort_keys=True) == json.dumps(calls, sort_keys=True)  # 1 is not True.


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


ARGUMENTS = {"s": 'a\n"é', "n": -1.5, "l": [True, {"k": None}]}


@every_syntax
@repeatable(max_examples=120)
@given(st.data(), st.sampled_from(["<s>assistant:", "<think>", "<|channel|>final<|message|>"]))
def test_any_text_gives_the_same_events_wherever_it_is_cut(name, data, prompt):
    speaker = speaker_of(name)
    good = written(name, "Hm." * bool(speaker.family.thoughts), calls=[("f", ARGUMENTS)])
    places = st.integers(0, len(good))
    slices = st.builds(lambda start, end: good[start:end], st.just(0) | places, places)
    scraps = st.sampled_from([*speaker.family.markers.split(), *TRICKY, "f", "to=", "🙂"])
    text = "".join(data.draw(st.lists(slices | scraps, max_size=5)))
    layout = speaker.layout(TOOLS, prompt=prompt)
    for _, arguments, is_whole in speaker.read(layout, text).calls:
        assert is_json(arguments) == is_whole


@every_syntax
def test_a_call_cut_short_is_never_valid_json_and_is_text_until_it_has_a_name(name):
    speaker, arguments = speaker_of(name), {"l": [{"k": "}"}], "n": 12, "s": "ab"}
    layout, tokens = speaker.layout(TOOLS), speaker.tokens(written(name, calls=[("f", arguments)]))
    outcomes = []
    for count in range(len(tokens) + 1):
        deltas = speaker.deltas(layout, tokens[:count])
        reply = reply_of(events_of(layout, deltas))
        for _, text, is_whole in reply.calls:
            assert json.dumps(arguments).startswith(text) and is_json(text) == is_whole
            assert is_whole or not reply.text
        if not reply.calls and name != "harmony":  # Its headers are never text.
            assert reply.text == speaker.tokenizer.decode(tokens[:count], skip_special_tokens=False)
        outcomes.append(1 + reply.calls[0][2] if reply.calls else 0)
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1, 2}


@every_syntax
def test_a_function_that_was_not_offered_is_text_to_the_letter(name):
    speaker = speaker_of(name)
    for function in ("g", "ff", "f.x"):
        text = written(name, calls=[(function, {"s": "a"})])
        assert speaker.read(speaker.layout(TOOLS), text) == Reply(text=text)


@every_syntax
@pytest.mark.parametrize("arguments", [{"s": "§" * 9}, {"l": [{"k": "§" * 9}]}])
def test_each_letter_of_text_and_arguments_is_sent_at_once(name, arguments):
    speaker = speaker_of(name)
    layout = speaker.layout(TOOLS)
    for text in (written(name, calls=[("f", arguments)]), written(name, text="§" * 9)):
        parser, sent = ReplyParser(layout), []
        for delta in speaker.deltas(layout, speaker.tokens(text)):
            events = parser.feed(delta, is_last=False)
            sent.append(sum(e.text.count("§") for e in events if isinstance(e, Arguments | Text)))
            assert sent[-1] == delta.count("§")
        assert sum(sent) == 9


def work_of(layout, pieces):
    """The lines of Python that run, and the bytes that they allocate, which counts copying."""
    parser, lines, allocated, before = ReplyParser(layout), 0, 0, 0

    def count(*_):
        nonlocal lines, allocated, before
        now, peak = tracemalloc.get_traced_memory()
        lines, allocated, before = lines + 1, allocated + max(peak - before, 0), now
        tracemalloc.reset_peak()
        return count

    tracer = sys.gettrace()
    tracemalloc.start()
    sys.settrace(count)
    try:
        for piece in pieces:
            parser.feed(piece, is_last=False)
        parser.feed("", is_last=True)
    finally:
        sys.settrace(tracer)
        tracemalloc.stop()
    assert parser.num_calls == 1
    return lines, allocated


@pytest.mark.parametrize(
    ("name", "whole_calls"), [*((name, False) for name in FAMILIES), ("hermes", True)]
)
@pytest.mark.parametrize("size_of_piece", [256, sys.maxsize])
def test_cost_is_linear_in_the_arguments_length(name, whole_calls, size_of_piece):
    speaker = speaker_of(name)
    layout = speaker.layout(TOOLS, whole_calls=whole_calls)

    def work(count):
        line = f'{"x" * 400} "</parameter>"\n'
        call = ("f", {"s": line * count, "l": [{"k": line}] * count})
        text = "".join(speaker.deltas(layout, speaker.tokens(written(name, calls=[call]))))
        return work_of(
            layout, [text[i : i + size_of_piece] for i in range(0, len(text), size_of_piece)]
        )

    work(1)  # The first compiles regexes.
    for small, large in zip(work(8), work(64), strict=True):
        assert large < 8 * 1.25 * small


NEW = [name for name in FAMILIES if name not in ("hermes", "llama3_json", "pythonic")]


def spelt_out(speaker, text):
    for marker in speaker.family.markers.split():
        text = text.replace(marker, marker[:2] + SPELT + marker[2:])
    return text


@pytest.mark.parametrize("name", NEW)
def test_markers_spelt_in_ordinary_tokens_are_text(name):
    speaker = speaker_of(name)
    layout = speaker.layout(TOOLS)
    quoted = "Say " + written(name, "Hm.", "Hi.", [("f", {"s": "a"})])
    spelt = spelt_out(speaker, quoted)
    assert speaker.read(layout, written(name, text=spelt)) == Reply(text=quoted)

    markers = (
        speaker.family.markers.replace('"', "") if name != "gemma4" else speaker.family.markers
    )
    call = written(name, calls=[("f", {"s": spelt_out(speaker, markers)})])
    assert speaker.read(layout, call).calls == (("f", json.dumps({"s": markers}), True),)


@pytest.mark.parametrize("name", [name for name, f in FAMILIES.items() if f.are_special])
def test_markers_in_messages_and_earlier_calls_do_not_become_tokens(name):
    tokenizer, markers = speaker_of(name).tokenizer, FAMILIES[name].markers

    def control_tokens(text):
        said = message(text, calls=[("f", {"s": text})])
        messages = [{"role": "user", "content": text}, said, {"role": "tool", "content": text}]
        prompt = tokenizer.chat_template.render(messages, ChatOptions())
        (tokens,) = tokenizer.encode_rendered([prompt], add_special_tokens=False)
        assert text in tokenizer.decode(tokens, skip_special_tokens=True)
        return [token for token in tokens if token in tokenizer.special_ids]

    assert control_tokens(markers) == control_tokens("a")


THINKERS = [name for name, family in FAMILIES.items() if family.thoughts]


@pytest.mark.parametrize("name", THINKERS)
def test_stop_strings_skip_thoughts_and_markers_and_thoughts_are_counted(name):
    speaker = speaker_of(name)
    layout = speaker.layout(TOOLS)
    stream, deltas = speaker.stream(layout, "Q", "n", "|", "K"), []
    for token in speaker.tokens(written(name, "QQQ", "Yes. Q No.")):
        deltas += [stream.push(token)] if stream.stop is None else []
    assert reply_of(events_of(layout, [*deltas, stream.flush()])) == Reply("QQQ", "Yes. ")
    padding = {"qwen3": "\n\n", "gemma4": "thought\n\n"}.get(speaker.family.thoughts, "")
    assert stream.num_reasoning_tokens == len(speaker.tokens("QQQ" + padding))


@pytest.mark.parametrize("name", THINKERS)
def test_an_earlier_thought_reaches_the_template_under_any_of_its_names(name):
    for key in ("reasoning", "reasoning_content", "thinking"):
        messages = [ASK, {"role": "assistant", "content": "Yes.", key: "Pondering."}]
        assert "Pondering." in speaker_of(name).tokenizer.chat_template.render(
            messages, ChatOptions()
        )


@every_syntax
def test_auto_finds_the_syntax_that_the_template_writes(name):
    speaker = speaker_of(name)
    chosen = choose_syntaxes(speaker.tokenizer, None, AUTO, AUTO)
    assert (chosen.calls, chosen.thoughts) == speaker.family[:2]
    unknown = choose_syntaxes(speaker.tokenizer, "{{ tools }}{{ messages }}", AUTO, AUTO)
    assert str(unknown) == "tool calls: none, reasoning: none"


@pytest.mark.parametrize(
    ("calls", "thoughts", "words"),
    [
        ("gemma4", None, "--tool-call-parser gemma4 needs <|tool_call> and"),
        ("glm47", "glm47", "needs <arg_key> and"),
        (None, "mistral", "--reasoning-parser mistral needs [THINK] and [/THINK]"),
        (None, "openai_gptoss", "--reasoning-parser openai_gptoss needs <|start|>"),
        ("openai", "qwen3", "cannot work together"),
    ],
)
def test_parsers_that_cannot_work_are_refused(calls, thoughts, words):
    with pytest.raises(ValueError) as raised:
        choose_syntaxes(speaker_of("hermes").tokenizer, None, calls, thoughts)
    assert words in str(raised.value)
