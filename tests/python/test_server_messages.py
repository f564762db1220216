"""/v1/messages, through Anthropic's own client."""

import json

import pytest
from scripted import CITY, anthropic, call, think
from serving import HELLO, MESSAGES, conversing, serve

pydantic = pytest.importorskip("pydantic")

WEATHER = {"name": "weather", "description": "Now.", "input_schema": CITY}
USUAL = {"model": "tiny", "max_tokens": 500, "messages": HELLO}
NO_THOUGHT = {"thinking": {"type": "disabled"}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def summary(message):
    blocks = [
        b.model_dump(exclude={"id", "parsed_output"}, warnings=False) for b in message.content
    ]
    usage = message.usage
    prompt = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    return blocks, message.stop_reason, message.stop_sequence, prompt, usage.output_tokens


def create(scripted, **fields):
    """The message, once the client's accumulator has rebuilt the same from a stream."""
    whole = scripted.anthropic.messages.create(**USUAL | fields)
    anthropic.types.Message.model_validate(whole.to_dict())
    with scripted.anthropic.messages.stream(**USUAL | fields) as stream:
        assert summary(stream.get_final_message()) == summary(whole)
    return whole


def test_the_clients_accumulator_rebuilds_thoughts_text_and_calls(scripted):
    calls = call("weather", city="Oslo") + call("weather", city="北京")
    scripted.says(think("Two 🙂 cities.") + "One moment." + calls)
    message = create(scripted, tools=[WEATHER])
    thought, words, *made = message.content
    assert (thought.thinking, words.text) == ("Two 🙂 cities.", "One moment.") and thought.signature
    assert [(each.name, each.input["city"]) for each in made] == [
        ("weather", "Oslo"),
        ("weather", "北京"),
    ]
    assert message.stop_reason == "tool_use" and made[0].id != made[1].id
    assert message.id == f"msg_{message._request_id}"


def test_stop_reasons(scripted):
    scripted.says("12345")
    for fields, expected in [
        ({}, ("12345", "end_turn", None)),
        ({"max_tokens": 2}, ("12", "max_tokens", None)),
        ({"stop_sequences": ["9", "34"]}, ("12", "stop_sequence", "34")),
    ]:
        message = create(scripted, **fields)
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


@pytest.mark.parametrize("fields", [{"max_tokens": 80}, {"stop_sequences": ["8"]}])
def test_a_call_that_is_cut_short_has_no_input_and_does_not_ask_to_be_run(scripted, fields):
    scripted.says(call("weather", city="7" * 100 + "8"))
    message = create(scripted, tools=[WEATHER], **fields)
    assert (message.content[0].input, message.stop_reason) == ({}, "max_tokens")


def test_the_client_keeps_the_complete_values_of_a_streamed_call_that_is_cut_short(scripted):
    scripted.says(call("weather", days=2, city="Oslo").partition("lo")[0])
    whole = scripted.anthropic.messages.create(**USUAL, tools=[WEATHER])
    with scripted.anthropic.messages.stream(**USUAL, tools=[WEATHER]) as stream:
        streamed = stream.get_final_message()
    assert (whole.content[0].input, streamed.content[0].input) == ({}, {"days": 2})
    assert whole.stop_reason == streamed.stop_reason == "max_tokens"


def test_the_end_of_the_context_has_anthropics_words(tiny_model):
    with serve(tiny_model) as server:
        answer = server.ask(MESSAGES, conversing(MESSAGES, max_tokens=999, ignore_eos=True))
        assert answer["stop_reason"] == "model_context_window_exceeded"
        long = conversing(MESSAGES, [{"role": "user", "content": "7" * 300}])
        tokens = server.ask(f"{MESSAGES}/count_tokens", long)["input_tokens"]
        status, message = server.refusal(MESSAGES, long)
    assert status == 400 and message.startswith(
        f"prompt is too long: {tokens} tokens > 256 maximum"
    )


def test_count_tokens_counts_the_prompt(scripted):
    scripted.says("Yes.")
    fields = {"system": "Be brief.", "tools": [WEATHER], **NO_THOUGHT}
    counted = scripted.anthropic.messages.count_tokens(model="tiny", messages=HELLO, **fields)
    assert counted.input_tokens == summary(create(scripted, **fields))[3]


def test_a_request_like_claude_codes_is_served_from_the_cache_whatever_its_header(scripted):
    scripted.says("Yes.")

    def ask(stamp):
        rules = text("7" * 200, cache_control={"type": "ephemeral"})
        return scripted.anthropic.beta.messages.create(
            **USUAL,
            system=[text(f"x-anthropic-billing-header: cc_version=2; cch={stamp};"), rules],
            thinking={"type": "adaptive"},
            metadata={"user_id": stamp},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            extra_body={"cache_salt": "header"},
        ).usage

    first, second = ask("1a2b3"), ask("4c5d6")
    assert first.cache_read_input_tokens == 0
    assert second.input_tokens <= 16 < second.cache_read_input_tokens
    assert second.input_tokens + second.cache_read_input_tokens == first.input_tokens


def test_every_kind_of_block_reaches_the_prompt_in_order(scripted):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
    thoughts = [
        {"type": "thinking", "thinking": "Hm.", "signature": "any"},
        {"type": "redacted_thinking", "data": "unreadable"},
    ]
    result = {"type": "tool_result", "tool_use_id": "a"}
    results = [result | {"content": [text("snow")]}, result | {"content": "down", "is_error": True}]
    messages = [
        {"role": "user", "content": [text("One."), text("Two.")]},
        {"role": "assistant", "content": [*thoughts, text("Wait."), use]},
        {"role": "user", "content": [*results, text("And?")]},
        {"role": "system", "content": "Reminder."},
        {"role": "assistant", "content": "It is"},
    ]
    assert scripted.prompt(MESSAGES, conversing(MESSAGES, messages, system=[text("Rule.")])) == (
        "<s>system Rule.</s><s>user One.\nTwo.</s>"
        f"<s>assistant <think>Hm.</think>Wait.{call('weather', city='Oslo')}</s>"
        "<s>tool snow</s><s>tool Error: down</s><s>user And?</s><s>system Reminder.</s>"
        "<s>assistant It is"
    )


def test_a_message_with_no_blocks_keeps_its_turn(scripted):
    """The first is what the server itself returns for an empty reply."""
    empty = [{"role": role, "content": []} for role in ("assistant", "user")]
    assert scripted.prompt(MESSAGES, conversing(MESSAGES, [*HELLO, *empty])) == (
        "<s>user the cat</s><s>assistant </s><s>user </s><s>assistant "
    )


def test_system_messages_can_add_and_remove_tools(scripted):
    new = {"type": "tool_definition", "definition": WEATHER | {"name": "tide"}}
    changes = [
        {"type": "tool_addition", "tool": new},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
    ]
    messages = [*HELLO, {"role": "system", "content": changes}]
    prompt = scripted.prompt(MESSAGES, conversing(MESSAGES, messages, tools=[WEATHER]))
    assert "tide" in prompt and "weather" not in prompt


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "ping"}]
)
def test_tool_choice_holds_an_unscripted_model_to_a_tool(scripted, choice):
    scripted.says({})
    tools = [{"name": "ping", "input_schema": {"type": "object", "additionalProperties": False}}]
    fields = {"tools": tools, "tool_choice": choice, "extra_body": {"seed": 0}, **NO_THOUGHT}
    assert [(each.name, each.input) for each in create(scripted, **fields).content] == [
        ("ping", {})
    ]


def test_output_format_serves_the_parse_helper(scripted):
    class Lamp(pydantic.BaseModel):
        on: bool

    scripted.says({})
    message = scripted.anthropic.messages.parse(**USUAL, **NO_THOUGHT, output_format=Lamp)
    assert isinstance(message.parsed_output, Lamp)


def test_budget_tokens_closes_the_thought(scripted):
    scripted.says("<think>123456789")
    thinking = {"type": "enabled", "budget_tokens": 4}
    message = create(scripted, thinking=thinking, max_tokens=8, extra_body={"seed": 0})
    assert message.content[0].thinking == "1234"


def test_errors_have_anthropics_form(scripted):
    scripted.says({})
    with pytest.raises(anthropic.NotFoundError) as raised:
        create(scripted, model="other")
    assert raised.value.body["error"]["type"] == "not_found_error"
    fails = {"allowed_token_ids": [5], "stop_token_ids": [5], "min_tokens": 2}
    with (
        pytest.raises(anthropic.APIStatusError, match="api_error"),
        scripted.anthropic.messages.stream(**USUAL, extra_body=fails) as stream,
    ):
        stream.until_done()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "web"}]}, "'web_search_20250305'"),
        ({"tools": [{"name": "f"}]}, "input_schema"),
        ({"tools": [WEATHER] * 2}, "two tools"),
        ({"tools": [WEATHER] * 4097}, "4096"),
        ({"tool_choice": {"type": "tool"}}, "name"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'image'"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]}, "messages[0]"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "role"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(scripted, fields, words):
    status, message = scripted.server.refusal(MESSAGES, json.dumps(USUAL | fields).encode())
    assert status == 400 and words in message, message
