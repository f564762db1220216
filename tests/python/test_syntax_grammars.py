"""Each syntax's grammar and parser agree: whatever the one allows, the other reads as valid."""

import functools
import json
import random
import re

import pytest
from checkpoints import EOS
from schemas import FLAG, SCHEMAS, SMALL, TEXT, record
from syntaxes import FAMILIES, events_of, reply_of, speaker_of, written

from octavo import StructuredOutputsParams
from octavo._reply.grammar import reply_grammar
from octavo._reply.tools import BadTools, Tool

jsonschema = pytest.importorskip("jsonschema")
llguidance = pytest.importorskip("llguidance")

every_syntax = pytest.mark.parametrize("name", FAMILIES)
NOT_JSON = ["qwen3_coder", "glm45", "glm47", "gemma4", "pythonic"]


class _Vocabulary:
    """As the engine gives it to llguidance: markers are no text."""

    bos_token_id, eos_token_id = None, EOS

    def __init__(self, speaker):
        self.tokens = list(map(speaker.tokenizer.spell, range(speaker.backend.get_vocab_size())))
        self.special_token_ids = list(speaker.tokenizer.markers.values())
        self._bytes = {piece[0]: id_ for id_, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text):
        return [self._bytes[byte] for byte in (text.encode() if isinstance(text, str) else text)]


@functools.cache
def vocabulary_of(name):
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(speaker_of(name))))


def matcher_of(name, layout, content=None):
    matcher = llguidance.LLMatcher(vocabulary_of(name), reply_grammar(layout, content), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allows(name, layout, text, content=None):
    matcher = matcher_of(name, layout, content)
    for token in speaker_of(name).tokens(text):
        matcher.compute_bitmask()  # It fails the matcher if it is too much work.
        if not matcher.consume_token(token):
            return False
    return matcher.is_accepting()


def random_replies(name, layout, count, content=None):
    """The model likes markers, punctuation and whatever could end a value or pass for another."""
    speaker, start, draw = speaker_of(name), matcher_of(name, layout, content), random.Random(0)
    liked = [*speaker.family.markers.split(), *"\"'{}[](),:\n 1-\\", "</s>", "null", "True"]
    liked += ["\n</parameter>", "</parameter>", "</function>", "</parameter><parameter="]
    phrases = list(map(speaker.tokens, liked))
    for _ in range(count):
        matcher, tokens, wanted = start.deep_copy(), [], []
        while EOS not in tokens[-1:] and len(tokens) < 2000:
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error(), matcher.get_error()
            if not wanted or not mask[wanted[0]]:
                likely = [phrase for phrase in phrases if mask[phrase[0]]] * (draw.random() < 0.6)
                wanted = draw.choice(likely or [[t] for t, bias in enumerate(mask) if bias])
            tokens.append(wanted[0])
            assert matcher.consume_token(wanted[0])
            wanted = wanted[1:]
        if tokens.pop() == EOS:
            yield reply_of(events_of(layout, speaker.deltas(layout, tokens)))


def as_argument(schema):
    inner = {key: value for key, value in schema.items() if key != "$defs"}
    return record(v=inner) | {"$defs": schema.get("$defs", {})}


def string(**keywords):
    return {"type": "string", **keywords}


FORMATS = ["time", "date-time", "duration", "email", "hostname", "ipv6", "uri", "uuid4", "base64"]
MORE = {
    "string or null": {"anyOf": [string(), {"type": "null"}]},
    "string or bounded": {"anyOf": [string(), SMALL, record(a=FLAG), {"const": True}]},
    "anything": {},
    "unanchored": string(pattern="^a|1$|-+:"),
    "listed lookalikes": {"enum": ["1", 2, "x", "null", [1, {"k": "v"}]]},
    "merged": {"allOf": [record(a=SMALL), {"properties": {"a": {"minimum": 90}}}]},
    "map of strings": {"properties": {"a": FLAG}, "additionalProperties": TEXT, "type": "object"},
    **{name: string(format=name) for name in FORMATS},
}
PARAMETERS = {name: as_argument(schema) for name, schema in (SCHEMAS | MORE).items()}
PARAMETERS |= {
    f"top {name}": (SCHEMAS | MORE)[name]
    for name in ("optional fields", "tagged", "linked list", "merged", "map of strings")
}
BEYOND_GEMMA = ("map", "keys by pattern")


@pytest.mark.parametrize("name", [*NOT_JSON, "mistral", "mistral with a list", "harmony"])
def test_strict_calls_follow_their_schemas(name):
    speaker, checker = speaker_of(name), jsonschema.Draft202012Validator.FORMAT_CHECKER
    for title, schema in PARAMETERS.items():
        if name == "gemma4" and title in BEYOND_GEMMA:
            continue
        tools = [Tool("f", schema, strict=True)]
        layout = speaker.layout(tools, "required", None, False, prompt="</think><channel|>")
        replies = list(random_replies(name, layout, 6 if name in NOT_JSON else 1))
        assert replies, title
        for reply in replies:
            ((called, arguments, is_whole),) = reply.calls
            assert (reply.text, called, is_whole) == ("", "f", True), (title, reply)
            errors = jsonschema.Draft202012Validator(schema, format_checker=checker)
            assert errors.is_valid(json.loads(arguments)), (title, arguments)


TOOLS = [Tool("lamp", record(on=FLAG), strict=True), Tool("lamp.2"), Tool("ping", strict=True)]


@every_syntax
def test_a_reply_is_what_the_tool_choice_asks_for(name):
    speaker, yes = speaker_of(name), StructuredOutputsParams(choice=["yes"])
    required = list(random_replies(name, speaker.layout(TOOLS, "required"), 30))
    assert {call[0] for reply in required for call in reply.calls} == {t.name for t in TOOLS}
    assert all(reply.calls and not reply.text for reply in required)
    assert (max(len(reply.calls) for reply in required) > 1) == (name != "harmony")

    free = list(random_replies(name, speaker.layout(TOOLS, "auto", None, False), 100))
    assert {len(reply.calls) for reply in free} == {0, 1}

    shaped = list(random_replies(name, speaker.layout(TOOLS), 30, yes))
    assert {(reply.text, bool(reply.calls)) for reply in shaped} == {("yes", False), ("", True)}
    for called, arguments, is_whole in (c for r in required + free + shaped for c in r.calls):
        if called != "lamp.2":
            assert is_whole
            jsonschema.validate(
                json.loads(arguments), TOOLS[0].parameters if called == "lamp" else record()
            )

    alone = list(random_replies(name, speaker.layout(), 20, yes))
    assert {reply.text for reply in alone} == {"yes"}
    assert any(reply.reasoning for reply in alone) == bool(speaker.family.thoughts)


EDIT = record(new=string(), old=string(minLength=1))
WRITE = record(
    count={"anyOf": [SMALL, string()]},
    edits={"type": "array", "items": {"$ref": "#/$defs/edit"}},
    mode={"enum": ["a", "w"]},
    note={"type": ["string", "null"]},
    sure=FLAG,
    text=string(),
) | {"$defs": {"edit": EDIT}}


# Older Mistral templates add an id, which the grammar has no need of.
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "mistral with a list"])
def test_the_grammar_allows_what_the_template_writes(name):
    speaker = speaker_of(name)
    thought, text = (
        "Hm." * bool(speaker.family.thoughts),
        "So." * speaker.family.has_text_beside_calls,
    )
    good = {"count": 7, "edits": [{"new": "", "old": "a\n"}], "mode": "w", "note": None}
    good |= {"sure": True, "text": "<a>\n  é </parameter> b\n"}
    layout = speaker.layout([Tool("write", WRITE, strict=True)])

    def allowed(*parts, **changes):
        said = written(name, *parts, calls=[("write", good | changes)])
        # Inside a list or a dict, Python's strings must have JSON's quotes.
        said = re.sub(r"\{'.*?}", lambda found: found[0].replace("'", '"'), said)
        return allows(name, layout, said.replace("mode='w'", 'mode="w"'))

    assert allowed() and allowed(thought, text) and allowed(count="3 or so", note="", text="")
    assert not any([allowed(mode="x"), allowed(sure=1), allowed(edits=[{}]), allowed(more=1)])
    assert allows(name, layout, written(name, thought, "Only text."))


@pytest.mark.parametrize("name", ["qwen3_coder", "glm47", "gemma4"])
@pytest.mark.parametrize("value", [None, "a\nb", "null or so"])
def test_a_string_with_a_large_limit_can_end(name, value):
    schema = record(a={"type": ["string", "null", "array"], "minLength": 1, "maxLength": 10**6})
    layout = speaker_of(name).layout([Tool("f", schema, strict=True)])
    assert allows(name, layout, written(name, calls=[("f", {"a": value})]))


@pytest.mark.parametrize("name", ["qwen3_coder", "glm47", "gemma4"])
def test_patterns_that_would_stall_the_compiler_are_refused(name):
    patterns = [{"pattern": "abcdefgh|^z"}, {"pattern": "^[^h]*$"}]
    with pytest.raises(ValueError, match="too much work"):
        speaker_of(name).layout(
            [Tool("f", record(a=string(maxLength=10**6, allOf=patterns)), True)]
        )


@pytest.mark.parametrize("name", NOT_JSON)
def test_what_a_syntax_cannot_enforce_is_refused_if_strict_and_else_reported(name):
    schema = {"additionalProperties": SMALL, "maxProperties": 2}
    with pytest.raises(BadTools, match=f"'f'.*\"maxProperties\" cannot be enforced.*{name}"):
        speaker_of(name).layout([Tool("f", schema, strict=True)])
    layout = speaker_of(name).layout([Tool("f", schema)], "required")
    assert layout.unenforced == ["maxProperties of the tool 'f'"]


EITHER = {"anyOf": [string(minLength=1), string(maxLength=9)]}


@pytest.mark.parametrize("name", NOT_JSON)
@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (record(**{"a\n>:=": FLAG}), "cannot write the key"),
        (record(a={"$ref": "#/nowhere"}), "names no schema"),
        (record(a=False), "no arguments can satisfy"),
        (record(a={"allOf": [EITHER] * 40}), "steps"),
        (record(a={"allOf": [{"enum": [*map(str, range(9999))]}, *[EITHER] * 10]}), "steps"),
        ({"properties": [1]}, "malformed"),
        ({"properties": {"a": 1}}, "malformed"),
        (record(a={"anyOf": 3}), "malformed"),
        ({"required": "a"}, "malformed"),
    ],
)
def test_a_schema_that_cannot_be_written_names_its_tool(name, schema, words):
    with pytest.raises(BadTools, match=f"the tool 'f': .*{words}"):
        speaker_of(name).layout([Tool("f", schema)], "required")
