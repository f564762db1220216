"""For each model's syntax, a tokenizer with its markers and a chat template of our own."""

import functools
import itertools
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import checkpoints
import pytest
from tokenizers import AddedToken

pytest.importorskip("msgspec")

from octavo._checkpoint.files import locate
from octavo._reply.events import Arguments, CallBegun, CallEnded, Reasoning, Text
from octavo._reply.layout import make_layout
from octavo._reply.parser import ReplyParser
from octavo._reply.syntaxes import choose_syntaxes
from octavo._reply.tools import ToolChoice
from octavo._text.stream import TextStream
from octavo._text.tokenizer import Tokenizer

_CHAT = """\
{% macro reply(m, calls) %}REPLY{% endmacro %}
{% for tool in tools or () %}<s>tool {{ tool | tojson }}</s>{% endfor %}
{% for m in messages %}<s>{{ m.role }}:
{%- if m.role == "assistant" %}{{ reply(m, m.tool_calls | map(attribute="function") | list) }}
{%- else %}{{ m.content }}{% endif %}</s>{% endfor %}
{% if add_generation_prompt %}<s>assistant:{% endif %}"""
_QWEN_THOUGHT = (
    r"""{{ "<think>\n" ~ m.reasoning_content ~ "\n</think>\n\n" if m.reasoning_content }}"""
)
_HERMES = r"""{{ m.content }}{% for f in calls %}{{ "\n" if m.content or not loop.first -}}
<tool_call>
{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}
</tool_call>{% endfor %}"""
_LLAMA = """{% for f in calls %}{{ "; " if not loop.first -}}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}{% else %}{{ m.content -}}
{% endfor %}"""
_QWEN_CODER = r"""{{ m.content ~ ("\n\n" if m.content and calls else "") }}{% for f in calls %}
{{ "\n" if not loop.first }}<tool_call>
<function={{ f.name }}>
{% for key, value in f.arguments.items() %}<parameter={{ key }}>
{{ value | tojson if value is mapping or value is iterable and value is not string else value }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}"""
_GLM = """{{ GAP ~ "<think>" ~ m.reasoning_content ~ "</think>" ~ GAP if m.reasoning_content -}}
{{ m.content }}{% for f in calls %}{{ GAP if m.content or not loop.first -}}
<tool_call>{{ f.name ~ GAP }}{% for key, value in f.arguments.items() %}
<arg_key>{{ key }}</arg_key>{{ GAP -}}
<arg_value>{{ value if value is string else value | tojson }}</arg_value>{{ GAP }}
{%- endfor %}</tool_call>{% endfor %}"""
_GEMMA = r"""{% macro show(v) %}
{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}
{%- for key, each in v | dictsort %}{{ "," if not loop.first }}{{ key }}:{{ show(each) -}}
{% endfor %}}{% elif v is iterable %}[
{%- for each in v %}{{ "," if not loop.first }}{{ show(each) }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}
{{ "<|channel>thought\n" ~ m.reasoning ~ "\n<channel|>" if m.reasoning }}{{ m.content -}}
{% for f in calls %}<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>{% endfor %}"""
_MISTRAL = """{{ "[THINK]" ~ m.reasoning ~ "[/THINK]" if m.reasoning }}{{ m.content -}}
{% for f in calls %}[TOOL_CALLS]{{ f.name }}ID[ARGS]{{ f.arguments | tojson }}{% endfor %}"""
_MISTRAL_LIST = """{{ m.content }}{% if calls %}[TOOL_CALLS] [
{%- for f in calls %}{{ ", " if not loop.first }}{{ dict(f, id="a1b2c3d4e") | tojson }}{% endfor %}]
{%- endif %}"""
_PYTHONIC = """{% if calls %}[{% for f in calls %}{{ ", " if not loop.first }}{{ f.name }}(
{%- for key, value in f.arguments.items() %}{{ ", " if not loop.first -}}
{{ key }}={{ "%r" % (value,) }}{% endfor %}){% endfor %}]{% else %}{{ m.content }}{% endif %}"""
_HARMONY = """{% set next = joiner("<|end|><|start|>assistant") %}
{{ next() ~ "<|channel|>analysis<|message|>" ~ m.thinking if m.thinking -}}
{% if m.content %}{{ next() }}<|channel|>{{ "commentary" if calls else "final" }}<|message|>
{{- m.content }}{% endif %}
{% for f in calls %}{{ next() }}<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json
{{- "<|message|>" ~ f.arguments | tojson }}{% endfor %}"""

_THINK, _TAGS = "<think> </think>", "<tool_call> </tool_call>"
_GLM_TAGS = f"{_THINK} {_TAGS} <arg_key> </arg_key> <arg_value> </arg_value>"
_MISTRAL_TAGS = "[TOOL_CALLS] [ARGS] [THINK] [/THINK]"
_HARMONY_TAGS = "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>"


class Family(NamedTuple):
    calls: str
    thoughts: str | None
    markers: str
    reply: str
    are_special: bool = True
    has_text_beside_calls: bool = True

    @property
    def template(self):
        return _CHAT.replace("REPLY", self.reply)


FAMILIES = {
    "hermes": Family("hermes", "qwen3", f"{_THINK} {_TAGS}", _QWEN_THOUGHT + _HERMES, False),
    "llama3_json": Family("llama3_json", None, "<|python_tag|>", _LLAMA, True, False),
    "qwen3_coder": Family(
        "qwen3_coder", "qwen3", f"{_THINK} {_TAGS}", _QWEN_THOUGHT + _QWEN_CODER, False
    ),
    "glm45": Family("glm45", "glm45", _GLM_TAGS, _GLM.replace("GAP", r'"\n"'), False),
    "glm47": Family("glm47", "glm47", _GLM_TAGS, _GLM.replace("GAP", '""'), False),
    "gemma4": Family(
        "gemma4", "gemma4", '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>', _GEMMA
    ),
    "mistral": Family("mistral", "mistral", _MISTRAL_TAGS, _MISTRAL.replace("ID", "")),
    "mistral with ids": Family(
        "mistral",
        "mistral",
        f"{_MISTRAL_TAGS} [CALL_ID]",
        _MISTRAL.replace("ID", "[CALL_ID]a1b2c3d4e"),
    ),
    "mistral with a list": Family("mistral", None, "[TOOL_CALLS]", _MISTRAL_LIST),
    "pythonic": Family("pythonic", None, "<|python_tag|>", _PYTHONIC, True, False),
    "harmony": Family("openai", "openai_gptoss", _HARMONY_TAGS, _HARMONY),
}
ASK = {"role": "user", "content": "Go."}
SPELT = "\ue001"
"""Put inside a marker's name, it has the name spelt out in ordinary tokens."""


def backend_of(family):
    backend = checkpoints.byte_level_tokenizer()
    backend.add_tokens([AddedToken(m, special=family.are_special) for m in family.markers.split()])
    return backend


class Reply(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: tuple = ()
    """Each is a name, its arguments' text, and whether it is whole."""


class Speaker:
    """Stands for a model of one family: it turns text into tokens, and has them read."""

    def __init__(self, family):
        self.family, self.backend = family, backend_of(family)
        with tempfile.TemporaryDirectory() as folder:
            checkpoints.save_tokenizer(Path(folder), self.backend)
            Path(folder, "chat_template.jinja").write_text(family.template)
            self.tokenizer = Tokenizer(locate(folder))
        self.syntaxes = choose_syntaxes(self.tokenizer, None, family.calls, family.thoughts)

    def layout(self, tools=(), *choice, prompt="<s>assistant:", **options):
        return make_layout(
            self.syntaxes, self.tokenizer, tools, ToolChoice(*choice), prompt=prompt, **options
        )

    def tokens(self, text):
        parts = self.tokenizer.encode(text.split(SPELT), add_special_tokens=False)
        return [*itertools.chain(*parts)]

    def stream(self, layout, *stops):
        pieces = self.tokenizer.pieces(skip_special_tokens=not layout.needs_special_tokens)
        return TextStream(pieces, stops, markup=layout.markup)

    def deltas(self, layout, tokens):
        stream = self.stream(layout)
        return [*map(stream.push, tokens), stream.flush()]

    def read(self, layout, text):
        """The reply, once it is found to be the same wherever the text is cut."""
        return read_every_way(layout, "".join(self.deltas(layout, self.tokens(text))))


@functools.cache
def speaker_of(name, **changes):
    return Speaker(FAMILIES[name]._replace(**changes))


@functools.cache
def their_tokenizer(name):
    transformers = pytest.importorskip("transformers")
    speaker = speaker_of(name)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=speaker.backend, chat_template=speaker.family.template
    )


def message(thought="", text="", calls=()):
    made = [{"type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
    thoughts = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), thought)
    return {"role": "assistant", "content": text, "tool_calls": made, **thoughts}


def written(name, *parts, **keywords):
    """What transformers renders for a reply."""
    render = functools.partial(their_tokenizer(name).apply_chat_template, tokenize=False)
    whole = render([ASK, message(*parts, **keywords)])
    return whole.removeprefix(render([ASK], add_generation_prompt=True)).removesuffix("</s>")


def events_of(layout, pieces):
    """With neighbours of one kind joined."""
    parser, events = ReplyParser(layout), []
    for count, piece in enumerate(pieces, 1):
        for event in parser.feed(piece, is_last=count == len(pieces)):
            assert getattr(event, "text", None) != ""
            if hasattr(event, "text") and events and type(events[-1]) is type(event):
                event = replace(event, text=events.pop().text + event.text)
            events.append(event)
    return events


def reply_of(events):
    """Checks that each call begins, has its arguments and ends, with nothing between."""
    order = "".join(type(event).__name__ for event in events)
    assert re.fullmatch("(Reasoning|Text|CallBegunArgumentsCallEnded)*", order)
    reasoning, text, begun, arguments, ended = (
        [event for event in events if isinstance(event, kind)]
        for kind in (Reasoning, Text, CallBegun, Arguments, CallEnded)
    )
    calls = list(zip(begun, arguments, ended, strict=True))
    assert all(event.index == index for index, call in enumerate(calls) for event in call)
    return Reply(
        "".join(event.text for event in reasoning),
        "".join(event.text for event in text),
        tuple((first.name, middle.text, last.is_whole) for first, middle, last in calls),
    )


def read_every_way(layout, text):
    """Whole, letter by letter, and in two at every boundary."""
    whole = events_of(layout, [text])
    assert events_of(layout, [*text, ""]) == whole
    for cut in range(len(text) + 1):
        assert events_of(layout, [text[:cut], text[cut:]]) == whole
    return reply_of(whole)
