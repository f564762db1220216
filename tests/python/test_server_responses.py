"""/v1/responses, through OpenAI's own client."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import CITY, call, openai, serve_scripted, think
from serving import HELLO, RESPONSES

from octavo._server.dialects.responses.custom_input import CustomInput

pydantic = pytest.importorskip("pydantic")

WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
MAPS = {"type": "namespace", "name": "maps", "description": "Maps.", "tools": [WEATHER, PATCH]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": CITY}
EVENTS = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
TEXT_OF = {"function_call": "arguments", "custom_tool_call": "input"}


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]


def respond(scripted, **fields):
    """The response, once its stream has been found valid, and to spell out the same."""
    body = {"model": "tiny", "input": "the cat", **fields}
    whole = scripted.server.ask(RESPONSES, body)
    openai.types.responses.Response.model_validate(whole)
    events = scripted.server.ask(RESPONSES, body | {"stream": True})
    for event in events:
        EVENTS.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] == f"response.{whole['status']}"
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert without_ids(done) == without_ids(whole["output"])
    for item in done:
        if item["type"] != "tool_search_call" and item["status"] == "completed":
            deltas = [e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"]]
            text = item["content"][0]["text"] if "content" in item else item[TEXT_OF[item["type"]]]
            assert "".join(deltas) == text
    return whole


def test_the_clients_accumulator_rebuilds_the_unstreamed_response(scripted):
    calls = call("weather", city="Oslo") + call("weather", city="北京")
    scripted.says(think("Two 🙂 cities.") + "One moment." + calls)
    ask = {"model": "tiny", "input": "the cat", "tools": [WEATHER]}
    whole = scripted.openai.responses.create(**ask)
    with scripted.openai.responses.stream(**ask) as stream:
        snapshots = {e.output_index: e.snapshot for e in stream if hasattr(e, "snapshot")}
        streamed = stream.get_final_response()

    thought, message, *made = whole.output
    assert (thought.content[0].text, whole.output_text) == ("Two 🙂 cities.", "One moment.")
    assert [json.loads(each.arguments)["city"] for each in made] == ["Oslo", "北京"]
    assert snapshots == {1: message.content[0].text, 2: made[0].arguments, 3: made[1].arguments}
    added = {"id": True, "call_id": True, "parsed_arguments": True, "content": {0: {"parsed"}}}
    assert [each.model_dump(exclude=added, warnings=False) for each in streamed.output] == [
        each.model_dump(exclude=added) for each in whole.output
    ]
    assert streamed.usage.output_tokens_details == whole.usage.output_tokens_details
    assert respond(scripted, tools=[WEATHER])["usage"]["total_tokens"] == whole.usage.total_tokens


def test_usage_counts_cached_and_reasoning_tokens(scripted):
    scripted.says("<think>123</think>45")
    ask = {"input": "7" * 64, "cache_salt": "usage"}
    first, again = (scripted.server.ask(RESPONSES, ask)["usage"] for _ in range(2))
    assert (first["output_tokens"], first["output_tokens_details"]) == (8, {"reasoning_tokens": 3})
    assert first["input_tokens_details"]["cached_tokens"] == 0
    assert again["input_tokens_details"]["cached_tokens"] == (first["input_tokens"] - 1) // 16 * 16


def test_custom_namespaced_and_search_tools_come_back_as_they_were_offered(scripted):
    text = '*** "a"\\b\n\t🙂 é'
    calls = call("patch", input=text), call("maps__weather", city="Oslo")
    scripted.says("".join([*calls, call("maps__patch", input=""), call("tool_search", city="x")]))
    tools = [PATCH, MAPS, SEARCH]
    output = respond(scripted, tools=tools)["output"]
    assert [(each["type"], each.get("namespace"), each.get("name")) for each in output] == [
        ("custom_tool_call", None, "patch"),
        ("function_call", "maps", "weather"),
        ("custom_tool_call", "maps", "patch"),
        ("tool_search_call", None, None),
    ]
    assert (output[0]["input"], output[3]["arguments"]) == (text, {"city": "x"})
    scripted.server.logged("not enforced: the grammar of the tool 'patch'")

    prompt = scripted.prompt(RESPONSES, {"input": [*HELLO, *output], "tools": tools})
    assert prompt.count("start: /.+/") == 2 and prompt.count("Maps.") == 1
    for name, arguments in (("patch", {"input": text}), ("maps__weather", {"city": "Oslo"})):
        assert json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) in prompt


@given(st.text(), st.booleans(), st.data())
def test_a_custom_tools_input_is_the_same_however_it_is_cut(text, is_ascii, data):
    arguments = json.dumps({"input": text}, ensure_ascii=is_ascii)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(arguments)))))
    reader = CustomInput()
    pieces = [reader.feed(arguments[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert "".join(pieces) == text and reader.finish(arguments) == (text, "")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"a": 1, "input": "b"}, "b"),
        ({"text": "b"}, '{"text": "b"}'),
        ({"input": 7}, '{"input": 7}'),
    ],
)
def test_a_custom_tool_gets_whatever_else_the_model_writes(scripted, arguments, expected):
    scripted.says(call("patch", **arguments))
    assert respond(scripted, tools=[PATCH])["output"][0]["input"] == expected


def test_the_other_items_that_codex_sends_reach_the_prompt(scripted):
    def part(kind, text):
        return {"type": kind, "text": text}

    items = [
        {"type": "additional_tools", "role": "developer", "tools": [PATCH, SEARCH]},
        {"type": "message", "role": "developer", "content": [part("input_text", "Rule.")]},
        {"type": "agent_message", "content": [part("input_text", "Task.")]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "unreadable"},
        {"type": "reasoning", "summary": [part("summary_text", "Hm.")]},
        {"type": "tool_search_call", "call_id": "a", "arguments": {"city": "x"}},
        {"type": "tool_search_output", "call_id": "a", "tools": [MAPS]},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "x"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": [part("input_text", "Ok.")]},
    ]
    body = {"instructions": "Be brief.", "input": items, "tools": [SEARCH]}
    prompt = scripted.prompt(RESPONSES, body)
    shown = ['"tool_search"', '"patch"', "Be brief.", "Rule.", "user Task.", "<think>Hm.</think>"]
    places = [prompt.index(text) for text in [*shown, "maps__weather", "tool Ok."]]
    assert places == sorted(places) and "unreadable" not in prompt
    scripted.says(call("maps__weather", city="Oslo"))
    assert respond(scripted, **body)["output"][0]["namespace"] == "maps"


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [WEATHER]},
    ],
)
def test_tool_choice_holds_an_unscripted_model_to_a_tool(scripted, choice):
    scripted.says({})
    tools = [WEATHER | {"parameters": None}, PATCH]
    fields = {"parallel_tool_calls": False, "reasoning": {"effort": "none"}, "seed": 0}
    (item,) = respond(scripted, tools=tools, tool_choice=choice, **fields)["output"]
    assert (item["name"], json.loads(item["arguments"])) == ("weather", {})


def test_text_format_serves_the_parse_helper(scripted):
    class Lamp(pydantic.BaseModel):
        on: bool

    scripted.says({})
    ask = {"model": "tiny", "input": "the cat", "reasoning": {"effort": "none"}}
    assert isinstance(scripted.openai.responses.parse(**ask, text_format=Lamp).output_parsed, Lamp)


@pytest.mark.parametrize(("tool", "field"), [(WEATHER, "city"), (PATCH, "input")])
def test_a_call_that_is_cut_short_cannot_be_run(scripted, tool, field):
    scripted.says(call(tool["name"], **{field: "7" * 100}))
    response = respond(scripted, tools=[tool], max_output_tokens=80)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    (item,) = response["output"]
    assert item["status"] == response["status"] == "incomplete"
    assert item.get("input", "") == "" and item.get("arguments", "7").endswith("7")


def test_an_unfinished_message_is_continued(scripted):
    begun = {"role": "assistant", "content": "It is", "status": "in_progress"}
    assert scripted.prompt(RESPONSES, {"input": [*HELLO, begun]}).endswith("<s>assistant It is")


def test_previous_response_id_gives_the_prompt_of_the_whole_conversation(scripted):
    scripted.says({"the cat": think("Hm.") + call("weather", city="Oslo"), "snow": "Cold."})
    usual = {"tools": [WEATHER]}
    first = respond(scripted, **usual, input=HELLO, instructions="Not carried over.")
    id_ = first["output"][1]["call_id"]
    result = {"type": "function_call_output", "call_id": id_, "output": "snow"}
    linked = usual | {"previous_response_id": first["id"], "input": [result], "stream": True}
    second = scripted.server.ask(RESPONSES, linked)[-1]["response"]
    assert second["previous_response_id"] == first["id"]
    items = [*HELLO, *first["output"], result, *second["output"], *HELLO]
    prompt = scripted.prompt(RESPONSES, usual | {"input": items})
    assert "Hm." in prompt and "snow" in prompt and "Cold." in prompt
    linked = usual | {"previous_response_id": second["id"], "input": "the cat"}
    assert scripted.prompt(RESPONSES, linked) == prompt


def test_the_store_and_a_stored_conversation_are_bounded(tiny_model, tmp_path):
    limits = ("--max-stored-bytes", 5000, "--max-body-bytes", 3000)
    with serve_scripted(tiny_model, tmp_path, *limits) as scripted:
        scripted.says("Yes.")
        server = scripted.server

        def store(**fields):
            return server.ask(RESPONSES, {"input": "7" * 1500, **fields})["id"]

        def status(id_, text="a"):
            body = {"input": text, "previous_response_id": id_, "store": False}
            return server.fetch(RESPONSES, body)[0]

        first, second, unstored = store(), store(), store(store=False)
        assert [status(each) for each in (second, first, unstored)] == [200, 200, 400]
        third = store()
        assert [status(each) for each in (first, second, third)] == [200, 400, 200]
        assert (
            "--max-stored-bytes" in server.refusal(RESPONSES, {"previous_response_id": second})[1]
        )
        assert status(third, "7" * 1500) == 413


def test_a_failure_in_a_stream_is_reported_and_the_client_raises(scripted):
    scripted.says({})
    fails = {"allowed_token_ids": [5], "stop_token_ids": [5], "min_tokens": 2}
    events = scripted.server.ask(RESPONSES, {"input": "a", "stream": True, **fails})
    assert [EVENTS.validate_python(each).type for each in events[-2:]] == [
        "response.failed",
        "error",
    ]
    with (
        pytest.raises(openai.APIError, match="no token can be drawn"),
        scripted.openai.responses.stream(model="tiny", input="a", extra_body=fails) as stream,
    ):
        stream.until_done()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "web_search"}]}, "hosted tool 'web_search'"),
        ({"tools": [MAPS | {"tools": [{"type": "mcp"}]}]}, "tools[0].tools[0] is the hosted"),
        ({"tools": [{"type": "tool_search"}]}, "hosted tool 'tool_search'"),
        ({"tools": [{"type": "function"}]}, "a type and a name"),
        ({"tools": [MAPS | {"name": "a" * 129}]}, "128"),
        ({"tools": [WEATHER] * 2}, "two tools"),
        ({"tools": [MAPS] * 2049}, "more than 4096 tools"),
        ({"tools": [WEATHER], "tool_choice": {"type": "file_search"}}, "tool_choice"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "'item_reference'"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image'"),
        ({"input": [*HELLO, {"type": "function_call", "name": "f"}]}, "input[1]"),
        ({"input": [{"role": "sytem", "content": "a"}]}, "input[0]"),
        ({"input": HELLO * 16385}, "16384"),
        ({"input": []}, "one or more messages"),
        ({"previous_response_id": 7}, "previous_response_id"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"truncation": "auto"}, "truncation"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(scripted, fields, words):
    status, message = scripted.server.refusal(RESPONSES, {"input": "a"} | fields)
    assert status == 400 and words in message, message
