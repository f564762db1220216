"""Structured output, tool calls and reasoning, through OpenAI's own client."""

import contextlib
import itertools
import json
import shutil
from typing import Literal

import checkpoints
import pytest
from running import run_python
from schemas import FLAG, SCHEMAS, record
from serving import CHAT, COMPLETIONS, ENDLESS, HELLO, ROOMY, serve
from tokenizers import AddedToken

jsonschema = pytest.importorskip("jsonschema")
openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")

TEMPLATE = (
    "{% for t in tools or () %}[tool] {{ t.function.name }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}] {{ m.reasoning_content }}{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}[assistant] {{ prefill }}{% endif %}"
)
THINK, TAGS = ["<think>", "</think>"], ["<tool_call>", "</tool_call>"]
# Each is one token, so that biases can make the random model say them in any order.
LINES = ['\n{"name": "lamp", "argu', 'ments": {"on": true}}\n', "Wait.", "\nhm\n", "\n\n"]
BAD_ARGUMENTS = 'ments": {"on": 7}}\n'
# Ordinary text that reads like a marker.
SPELT = {
    "</think>": ["a</th", "ink>b"],
    "hermes": ["<tool_c", "all>"],
    "llama3_json": ["<|py", "thon_tag|>"],
}
PARAMETERS = {"lamp": record(on=FLAG), "chain": SCHEMAS["linked list"], "ping": None}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in PARAMETERS.items()
]
STRICT_TOOLS = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
# The format, and what the tokenizer makes of its tags.
SETUPS = ["hermes added", "hermes special", "hermes text", "llama3_json special"]


class Agent:
    def __init__(self, server, tokenizer=None):
        self.server = server
        self.token_of = tokenizer and tokenizer.token_to_id
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="no", http_client=direct)

    def script(self, *names):
        """Fields that make the model prefer these tokens, each once and in turn, and then stop."""
        biases = {self.token_of(name): 9000 - 100 * i for i, name in enumerate([*names, "</s>"])}
        return {"logit_bias": biases, "repetition_penalty": 1e4}

    def choices(self, **fields):
        """The answer's choices, once its stream has been found to join to the same."""
        ask = {"model": "tiny", "messages": HELLO, "seed": 0, "extra_body": fields}
        choices = self.client.chat.completions.create(**ask).choices
        with self.client.chat.completions.stream(**ask) as stream:
            chunks = [event for event in stream if event.type == "chunk"]
        assert list(map(summary, chunks[-1].snapshot.choices)) == list(map(summary, choices))
        return choices

    def reply(self, **fields):
        return summary(self.choices(**fields)[0])


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning", ""), message.content or "", calls, choice.finish_reason


def valid_calls(choice):
    calls = choice.message.tool_calls or []
    for call in calls:
        schema = PARAMETERS[call.function.name] or record()
        jsonschema.validate(json.loads(call.function.arguments), schema)
    assert len({call.id for call in calls}) == len(calls)
    return [call.function.name for call in calls]


@contextlib.contextmanager
def start_agent(tiny_model, folder, setup, template=TEMPLATE):
    parser, tags = setup.split()
    shutil.copytree(tiny_model, folder, dirs_exist_ok=True)
    tokenizer = checkpoints.byte_level_tokenizer()
    markers = [*THINK, *([] if tags == "text" else [*TAGS, "<|python_tag|>"])]
    tokenizer.add_tokens([AddedToken(name, special=tags == "special") for name in markers])
    tokenizer.add_tokens([*LINES, BAD_ARGUMENTS, *itertools.chain(*SPELT.values())])
    checkpoints.save_tokenizer(folder, tokenizer)
    flags = ("--tool-call-parser", parser, "--reasoning-parser", "qwen3", *ROOMY)
    with serve(folder, "--chat-template", template, "--enable-auto-tool-choice", *flags) as server:
        agent = Agent(server, tokenizer)
        with agent.client:
            yield agent


@pytest.fixture(scope="module", params=SETUPS)
def any_agent(request, tiny_model, tmp_path_factory):
    with start_agent(tiny_model, tmp_path_factory.mktemp("agent"), request.param) as agent:
        yield agent


@pytest.fixture(scope="module")
def agent(tiny_model, tmp_path_factory):
    with start_agent(tiny_model, tmp_path_factory.mktemp("agent"), SETUPS[0]) as agent:
        yield agent


NO_THOUGHT = {"chat_template_kwargs": {"prefill": "<think></think>"}}
MANY = {"n": 24, "max_tokens": 400, "temperature": 3, **NO_THOUGHT}


def finished(choices):
    done = [choice for choice in choices if choice.finish_reason != "length"]
    assert len(done) >= len(choices) // 2
    return done


def test_required_calls_follow_their_schemas(any_agent):
    choices = finished(any_agent.choices(tools=TOOLS, tool_choice="required", **MANY))
    assert {(c.finish_reason, c.message.content) for c in choices} == {("tool_calls", None)}
    names = [valid_calls(choice) for choice in choices]
    assert {name for each in names for name in each} == set(PARAMETERS)
    assert max(map(len, names)) > 1


def test_a_named_function_or_a_ban_on_parallel_calls_gives_one_call(any_agent):
    named = {"type": "function", "function": {"name": "chain"}}
    for choice in finished(any_agent.choices(tools=TOOLS, tool_choice=named, **MANY)):
        assert valid_calls(choice) == ["chain"]
    only_one = {"tool_choice": "required", "parallel_tool_calls": False}
    for choice in finished(any_agent.choices(tools=TOOLS, **only_one, **MANY)):
        assert len(valid_calls(choice)) == 1


def test_tools_beside_a_response_format_give_calls_or_that_format(any_agent):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": record(lit=FLAG)}}
    choices = finished(any_agent.choices(tools=STRICT_TOOLS, response_format=form, **MANY))
    assert {choice.finish_reason for choice in choices} == {"stop", "tool_calls"}
    for choice in choices:
        if not valid_calls(choice):
            jsonschema.validate(json.loads(choice.message.content), record(lit=FLAG))


def test_strict_tools_leave_the_model_free_to_talk(any_agent):
    fields = any_agent.script("Wait.") | NO_THOUGHT
    assert any_agent.reply(tools=STRICT_TOOLS, **fields) == ("", "Wait.", [], "stop")


def test_a_grammar_starts_after_the_thought(any_agent):
    fields = {"structured_outputs": {"choice": ["yes"]}}
    thought = any_agent.script("<think>", LINES[3], "</think>")
    assert any_agent.reply(**fields, **thought) == ("hm", "yes", [], "stop")
    opened = {"chat_template_kwargs": {"prefill": "<think>\n"}}
    thought = any_agent.script("Wait.", "</think>")
    assert any_agent.reply(**fields, **opened, **thought) == ("Wait.", "yes", [], "stop")
    assert any_agent.reply(**fields, **any_agent.script("y")) == ("", "yes", [], "stop")


@pytest.mark.parametrize("tools", [TOOLS, STRICT_TOOLS])
def test_the_model_may_think_talk_and_then_call(agent, tools):
    said = ["<think>", LINES[3], "</think>", "\n\n", "Wait.", TAGS[0], *LINES[:2], TAGS[1]]
    expected = ("hm", "Wait.", [("lamp", '{"on": true}')], "tool_calls")
    assert agent.reply(tools=tools, **agent.script(*said)) == expected


def test_stop_strings_apply_to_the_answer_and_not_to_the_thought(agent):
    said = agent.script("<think>", LINES[3], "</think>", "\n\n", "Wait.")
    assert agent.reply(stop=["hm", "\n", "it"], **said) == ("hm", "Wa", [], "stop")


def test_a_call_ends_a_thought_that_is_never_closed(agent):
    said = agent.script("<think>", LINES[3], TAGS[0], *LINES[:2], TAGS[1])
    assert agent.reply(tools=TOOLS, **said) == ("hm", "", [("lamp", '{"on": true}')], "tool_calls")


def test_a_spelt_out_marker_does_not_end_the_thought_before_the_grammar_starts(agent):
    said = agent.script("<think>", *SPELT["</think>"], "</think>")
    assert agent.reply(structured_outputs={"choice": ["yes"]}, **said)[1] == "yes"


def test_a_spelt_out_marker_does_not_free_a_strict_tool_from_its_schema(any_agent):
    for parser in ("hermes", "llama3_json"):
        fields = any_agent.script(*SPELT[parser], LINES[0], BAD_ARGUMENTS) | NO_THOUGHT
        (choice,) = any_agent.choices(tools=STRICT_TOOLS, max_tokens=40, **fields)
        valid_calls(choice)


@pytest.mark.parametrize("draft", ["04", "07"])
def test_a_tools_schema_may_be_of_an_older_draft(agent, draft):
    pair = {"type": "array", "items": [{"enum": [1]}, {"enum": [2]}], "minItems": 2, "maxItems": 2}
    schema = {
        "$schema": f"http://json-schema.org/draft-{draft}/schema#",
        "$ref": "#/definitions/a",
        "definitions": {"a": record(pair=pair)},
    }
    fields = {"parallel_tool_calls": False, "max_tokens": 400, **NO_THOUGHT}
    ((_, arguments),) = agent.reply(**tool_with(schema), **fields)[2]
    assert json.loads(arguments) == {"pair": [1, 2]}


def test_what_is_cut_short_or_may_not_be_called_is_content(agent):
    said = [TAGS[0], *LINES[:2], TAGS[1]]
    fields = {"tools": TOOLS, **agent.script(*said)}
    assert agent.reply(**fields, max_tokens=2) == ("", "".join(said[:2]), [], "length")
    assert agent.reply(**fields, tool_choice="none") == ("", "".join(said), [], "stop")


def test_earlier_calls_results_and_reasoning_reach_the_template(agent):
    call = {"id": "1", "type": "function", "function": {"name": "lamp", "arguments": '{"on":true}'}}
    messages = [
        {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "lit"},
        {"role": "assistant", "content": "ok", "tool_calls": None},
    ]
    tokens = agent.server.ask("/tokenize", {"messages": messages, "tools": TOOLS[:1]})["tokens"]
    assert agent.server.ask("/detokenize", {"tokens": tokens})["prompt"] == (
        '[tool] lamp[assistant] hm{"on": true}[tool] lit[assistant] ok[assistant] '
    )


def test_completions_take_structured_outputs(agent):
    body = {"prompt": ["the", "cat"], "structured_outputs": {"regex": "x{3}", "json": None}}
    assert [c["text"] for c in agent.server.ask(COMPLETIONS, body)["choices"]] == ["xxx"] * 2


def tool_with(parameters):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    return {"tools": [tool], "tool_choice": "required"}


def test_bad_requests_say_why_and_spare_their_neighbour(agent):
    server = agent.server
    own_address = {"$ref": f"{server.url}/fetched.json"}
    bad_call = {"role": "assistant", "tool_calls": [{"function": {"arguments": "{}"}}]}
    cases = [
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        (
            {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
            "either",
        ),
        ({"structured_outputs": {"json": {"type": "colour"}}, "stream": True}, "colour"),
        ({"structured_outputs": {"json": {"not": {}}}}, '"not"'),
        ({"structured_outputs": {"json": {"title": "a" * 2**19}}}, "limit is 524288"),
        ({"structured_outputs": {"json": own_address}}, "ever fetched"),
        ({"structured_outputs": {"grammar": "start: A"}}, "structured_outputs.grammar"),
        (tool_with({"properties": {"a": own_address}}), "ever fetched"),
        (tool_with({"type": "array"}), "schema of an object"),
        ({"tools": TOOLS * 2}, "two tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x'"),
        ({"tool_choice": "required"}, "no tools"),
        ({"messages": [bad_call]}, "tool_calls"),
    ]
    with contextlib.closing(server.start(COMPLETIONS, ENDLESS)):
        server.wait_for_load(1, 0)
        for fields, words in cases:
            status, message = server.refusal(CHAT, {"messages": HELLO} | fields)
            assert status == 400 and words in message, (words, message)
        server.wait_for_load(1, 0)
    server.wait_for_load(0, 0)
    assert "fetched.json" not in "".join(server.log)


def test_without_a_parser_a_call_can_be_required_but_not_left_to_the_model(tiny_model):
    body = {"messages": HELLO, "tools": TOOLS[2:], "seed": 0, "parallel_tool_calls": False}
    with serve(tiny_model, "--chat-template", TEMPLATE, *ROOMY) as server:
        status, message = server.refusal(CHAT, body)
        (choice,) = server.ask(CHAT, body | {"tool_choice": "required"})["choices"]
    assert status == 400 and "--tool-call-parser" in message
    assert [call["function"]["name"] for call in choice["message"]["tool_calls"]] == ["ping"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--reasoning-parser", "qwen3"], "<think>"), (["--enable-auto-tool-choice"], "needs --tool")],
)
def test_flags_that_cannot_work_stop_the_start(tiny_model, flags, words):
    usual = ("--port", 0, "--device", "cpu", "--num-gpu-blocks-override", 16)
    status, _, err = run_python("-m", "octavo", "serve", tiny_model, *usual, *flags)
    assert status != 0 and words in err and "Traceback" not in err


# SmolLM2's own template has no tools, and the model needs an example of a call.
TOOL_TEMPLATE = """\
{% macro turn(role, text) %}<|im_start|>{{ role }}
{{ text }}<|im_end|>
{% endmacro %}
{% macro call(function) %}<tool_call>
{"name": "{{ function.name }}", "arguments": {{ function.arguments | tojson }}}
</tool_call>{% endmacro %}
{% if tools %}
{{ turn("system", "You can call " ~ tools | map(attribute="function.name") | join(", ")) -}}
{% for city in ("Rome", "Lima") %}
{{ turn("user", "What is the weather in " ~ city ~ "?") -}}
{{ turn("assistant", call({"name": "Weather", "arguments": {"city": city}})) -}}
{{ turn("user", "Result: rain") ~ turn("assistant", "There is rain in " ~ city ~ ".") -}}
{% endfor %}
{% endif %}
{% for m in messages %}
{% if m.role == "tool" %}{{ turn("user", "Result: " ~ m.content) -}}
{% else %}{{ turn(m.role, call(m.tool_calls[0].function) if m.tool_calls else m.content) -}}
{% endif %}
{% endfor %}
<|im_start|>assistant
{{ "" }}"""


class Weather(pydantic.BaseModel):
    city: str


class Capital(pydantic.BaseModel):
    city: str
    continent: Literal["Africa", "Asia", "Europe"]


def test_a_real_model_answers_the_parse_helper_and_makes_a_round_trip(hub_model):
    flags = ("--tool-call-parser", "hermes", "--chat-template", TOOL_TEMPLATE)
    with serve(hub_model, *flags) as server, Agent(server).client as client:
        chat, usual = client.chat.completions, {"model": "tiny", "temperature": 0, "max_tokens": 60}
        question = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
        parsed = chat.parse(messages=question, response_format=Capital, **usual).choices[0].message
        assert parsed.parsed.city == "Paris"

        messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
        strict = [openai.pydantic_function_tool(Weather)]
        (call,) = chat.parse(messages=messages, tools=strict, **usual).choices[0].message.tool_calls
        assert call.function.parsed_arguments == Weather(city="Oslo")

        tools = [{"type": "function", "function": {"name": "Weather"}}]
        (asked,) = chat.create(messages=messages, tools=tools, **usual).choices
        assert summary(asked) == ("", "", [("Weather", '{"city": "Oslo"}')], "tool_calls")
        result = {"role": "tool", "tool_call_id": asked.message.tool_calls[0].id, "content": "snow"}
        messages += [asked.message, result]
        (answer,) = chat.create(messages=messages, tools=tools, **usual).choices
        assert "snow" in answer.message.content and answer.finish_reason == "stop"
